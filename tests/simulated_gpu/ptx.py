"""Turns a module of PTX, NVIDIA's assembly language, into a shared library for the host.

    ptx.py SOURCE LIBRARY

Each kernel becomes a `Kernel` of native/kernel.h. Its registers are the members of a struct, so
that a thread can return at a barrier and go on from there later. This file handles declarations
and control flow, and instructions.py handles the rest.
"""

import os
import re
import subprocess
import sys
from typing import NamedTuple

from instructions import Instruction, c_name

FUNCTION = re.compile(
    r"""\.(?P<kind>entry|func) \s* (?:\((?P<result>[^)]*)\))? \s* (?P<name>[\w$]+)
        \s* \((?P<parameters>[^)]*)\) [^;{]* (?P<end>[;{])""",
    re.VERBOSE,
)
VARIABLE = re.compile(r"\.[busf](?P<bits>\d+)\s[^;=]*?(?P<name>[\w$]+)(?:\[(?P<length>\d+)\])?\s*$")
# A statement is a brace, a label, or anything else up to a semicolon.
STATEMENT = re.compile(r"\s*([{}]|[\w$]+:(?!:)|[^;]+;)")


class Variable(NamedTuple):
    name: str
    size: int


def read_variable(declaration):
    """Read a declaration such as `.param .align 8 .b8 name[32]`."""
    found = VARIABLE.search(declaration)
    return Variable(found["name"], int(found["bits"]) // 8 * int(found["length"] or 1))


def read_statements(text, start):
    """Yield the statements of the function body that begins at `start`, without its braces."""
    depth = 1
    while True:
        found = STATEMENT.match(text, start)
        start, statement = found.end(), found[1].rstrip(";")
        depth += {"{": 1, "}": -1}.get(statement, 0)
        if depth == 0:
            return
        if statement not in ("{", "}"):
            yield " ".join(statement.split())


class Function:
    """A kernel or a device function. Names that inner scopes declare again share their storage."""

    def __init__(self, header, symbols):
        self.name = header["name"]
        self.is_kernel = header["kind"] == "entry"
        declarations = [header["result"] or "", *header["parameters"].split(",")]
        self.parameters = [read_variable(each) for each in declarations if each.strip()]
        self.symbols = dict(symbols)  # the C expression for each name of the PTX
        for index, parameter in enumerate(self.parameters):
            self.symbols[parameter.name] = f"(uint64_t)parameters[{index}]"
        self.registers = set()
        self.arrays = {}  # the sizes of local arrays and of calls' parameters, by name
        self.barriers = 0
        self.body = []

    def add(self, statement):
        if statement.endswith(":"):
            self.body.append(f"{c_name(statement[:-1])}:;")
        elif statement.startswith(".reg"):
            self.declare_registers(re.sub(r"\.reg\s*\.\w+", "", statement))
        elif statement.startswith((".local", ".param")):
            name, size = read_variable(statement)
            self.arrays[name] = max(size, self.arrays.get(name, 0))
            self.symbols[name] = f"(uint64_t)r->{c_name(name)}"
        elif not statement.startswith("."):
            instruction = Instruction(statement, self.symbols)
            self.body.append(f"if ({instruction.guard}) {{ {self.translate(instruction)} }}")

    def declare_registers(self, names):
        """`%r<3>` stands for `%r0, %r1, %r2`."""
        for declared in names.split(","):
            stem, _, count = declared.strip().rstrip(">").partition("<")
            for suffix in range(int(count)) if count else [""]:
                name = f"{stem}{suffix}"
                self.registers.add(name)
                self.symbols[name] = f"r->{c_name(name)}"

    def translate(self, instruction):
        operands = instruction.operands
        match instruction.opcode:
            case "ret" | "exit":
                return "return RETURNED;"
            case "trap":
                return "return TRAPPED;"
            case "bra":
                return f"goto {c_name(operands[0])};"
            case "bar" | "barrier" if self.is_kernel:
                self.barriers += 1
                number = self.barriers
                return f"thread->barrier = {number}; return AT_BARRIER; barrier_{number}:;"
            case "call":
                # The operands are an optional (result), the function's name and (arguments).
                (name,) = [each for each in operands if isinstance(each, str)]
                passed = [name for each in operands if isinstance(each, list) for name in each]
                pointers = ", ".join(f"(char *){self.symbols[each]}" for each in passed)
                call = f"{c_name(name)}(thread, (char *[]){{{pointers}}}, NULL)"
                return f"if ({call} == TRAPPED) return TRAPPED;"
        return instruction.to_c()

    def signature(self):
        return f"static Stop {c_name(self.name)}(Thread *thread, char **parameters, void *saved)"

    def to_c(self):
        struct = f"struct {c_name(self.name)}"
        lines = [f"{struct} {{"]
        lines += [f"uint64_t {c_name(name)};" for name in sorted(self.registers)]
        for name, size in self.arrays.items():
            lines.append(f"_Alignas(16) char {c_name(name)}[{size}];")
        lines += ["};", self.signature(), "{"]
        # Being volatile keeps arithmetic between the calls that change the rounding mode.
        lines.append(f"volatile {struct} fresh, *r = saved ? saved : &fresh;")
        for number in range(1, self.barriers + 1):
            lines.append(f"if (thread->barrier == {number}) goto barrier_{number};")
        lines += [*self.body, "return RETURNED;", "}"]
        if self.is_kernel:
            sizes = ", ".join(str(parameter.size) for parameter in self.parameters)
            members = f"{c_name(self.name)}, sizeof({struct}), {len(self.parameters)}, {{{sizes}}}"
            lines.append(f"const Kernel {self.name} = {{{members}}};")
        return "\n".join(lines)


def translate_module(ptx):
    ptx = re.sub(r"//.*|\.pragma.*|\.loc\s.*", "", ptx)
    pieces, symbols = ['#include "kernel.h"'], {}
    for found in re.finditer(r"^\.(?:global|const) ([^;=]*)(?:=([^;]*))?;", ptx, re.MULTILINE):
        name, size = read_variable(found[1])
        values = (found[2] or "0").strip().strip("{}")
        values = re.sub(r"\b0[fd]", "0x", values)  # A float is given as its bits.
        bits = VARIABLE.search(found[1])["bits"]
        length = size * 8 // int(bits)
        pieces.append(f"static _Alignas(16) uint{bits}_t {c_name(name)}[{length}] = {{{values}}};")
        symbols[name] = f"(uint64_t){c_name(name)}"
    # The address of a shared variable is its offset in the block's shared memory.
    offset = 0
    for found in re.finditer(r"\.shared \.align [^;]*", ptx):
        name, size = read_variable(found[0])
        symbols[name] = str(offset)
        offset += -(-size // 16) * 16
    pieces.append(f'_Static_assert({offset} <= SHARED_BYTES, "too much shared memory");')
    for header in FUNCTION.finditer(ptx):
        function = Function(header, symbols)
        if header["end"] == ";":
            pieces.append(f"{function.signature()};")
            continue
        for statement in read_statements(ptx, header.end()):
            function.add(statement)
        pieces.append(function.to_c())
    return "\n".join(pieces)


def main(source, library):
    with open(source) as file:
        code = translate_module(file.read())
    native = os.path.join(os.path.dirname(__file__), "native")
    # Several ranks may translate one kernel at once, so each writes a file of its own first.
    staged = f"{source}.so"
    flags = "-shared", "-fPIC", "-Og", "-w", "-fwrapv", "-fno-strict-aliasing", "-frounding-math"
    command = "cc", *flags, f"-I{native}", "-xc", "-", "-o", staged, "-lm"
    subprocess.run(command, input=code, text=True, check=True)
    os.rename(staged, library)
    os.remove(source)


if __name__ == "__main__":
    main(*sys.argv[1:])
