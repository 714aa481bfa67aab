"""Turns one instruction of PTX into a statement of C.

A register holds 64 bits and has no type. Each instruction names a type, reads its operands as that
type, and stores the bits of its result. Only the instructions that our kernels need are here.
"""

import re

TYPE = re.compile(r"[busf](8|16|32|64)|bf16|pred")
FLOAT_TYPES = {"f16", "bf16", "f32", "f64"}
SPECIAL_REGISTER = re.compile(r"%(n?tid|n?ctaid)\.[xyz]")
OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s]+")

# In these expressions, {0}, {1} and so on are the inputs.
FLOAT_OPERATIONS = {
    "abs": "fabs({0})",
    "add": "{0} + {1}",
    "copysign": "copysign({1}, {0})",
    "cos": "cos({0})",
    "div": "{0} / {1}",
    "ex2": "exp2({0})",
    "fma": "fma{suffix}({0}, {1}, {2})",
    "lg2": "log2({0})",
    "max": "fmax({0}, {1})",
    "min": "fmin({0}, {1})",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "rcp": "1 / {0}",
    "rsqrt": "1 / sqrt({0})",
    "sin": "sin({0})",
    "sqrt": "sqrt({0})",
    "sub": "{0} - {1}",
    "tanh": "tanh({0})",
}
INTEGER_OPERATIONS = {
    "abs": "{0} < 0 ? -{0} : {0}",
    "add": "{0} + {1}",
    "and": "{0} & {1}",
    "bfe": "({type})((uint64_t){0} << ({bits} - {1} - {2})) >> ({bits} - {2})",
    "bfi": "{1} & ~((1ull << {3}) - 1 << {2}) | ({0} & (1ull << {3}) - 1) << {2}",
    "clz": "{0} ? __builtin_clzll({0}) - (64 - {bits}) : {bits}",
    "div": "{1} ? {0} / {1} : -1",
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "neg": "-{0}",
    "not": "~{0}",
    "or": "{0} | {1}",
    "popc": "__builtin_popcountll({0})",
    "prmt": "permute({0}, {1}, {2})",
    "rem": "{1} ? {0} % {1} : {0}",
    "sub": "{0} - {1}",
    "xor": "{0} ^ {1}",
}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
COMPARISONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}  # the names for unsigned integers
ROUNDING_MODES = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}
INTEGER_ROUNDINGS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


def c_name(name):
    return "ptx_" + name.replace("%", "_").replace("$", "S")


def bits_of(type):
    if type == "pred":
        return 8
    return int(type.lstrip("busf"))


def c_type(type):
    """Return the integer type that holds the bits of a value of this PTX type."""
    if type.startswith("s"):
        return f"int{bits_of(type)}_t"
    return f"uint{bits_of(type)}_t"


class Instruction:
    """An instruction such as `@%p1 add.ftz.f32 %f3, %f1, %f2`.

    Its first operand is usually the result. An operand in braces or parentheses becomes a list.
    """

    def __init__(self, text, symbols):
        self.text = text
        self.symbols = symbols
        self.guard = "1"
        if text.startswith("@"):
            guard, text = text.split(" ", 1)
            self.guard = self.bits(guard[1:])
        name, _, operands = text.partition(" ")
        self.opcode, *self.modifiers = name.split(".")
        self.types = [each for each in self.modifiers if TYPE.fullmatch(each)]
        self.type = self.types[-1] if self.types else None
        self.operands = []
        for operand in OPERAND.findall(operands):
            if operand[0] in "{(":
                operand = re.findall(r"[^,\s]+", operand[1:-1])
            self.operands.append(operand)

    def to_c(self):
        if self.opcode in SPECIAL_CASES:
            statement = SPECIAL_CASES[self.opcode](self)
        elif self.type in FLOAT_TYPES and self.opcode in FLOAT_OPERATIONS:
            suffix = "" if self.type == "f64" else "f"
            statement = self.write(
                FLOAT_OPERATIONS[self.opcode].format(*self.inputs, suffix=suffix)
            )
        elif self.opcode in ("mul", "mad"):
            statement = multiply(self)
        elif self.type and self.opcode in INTEGER_OPERATIONS:
            names = {"type": c_type(self.type), "bits": bits_of(self.type)}
            statement = self.write(INTEGER_OPERATIONS[self.opcode].format(*self.inputs, **names))
        else:
            self.refuse()
        for modifier, mode in ROUNDING_MODES.items():
            if modifier in self.modifiers:
                return f"fesetround({mode}); {statement} fesetround(FE_TONEAREST);"
        return statement

    def refuse(self):
        raise NotImplementedError(f"the simulated GPU lacks the instruction {self.text}")

    def bits(self, operand):
        """Return C for the bits of a register, a constant or a variable's address."""
        if operand.startswith("!"):
            return f"!{self.bits(operand[1:])}"
        if SPECIAL_REGISTER.fullmatch(operand):
            return f"thread->{operand[1:]}"
        if operand.startswith(("0f", "0d")):  # a float, in hexadecimal
            return f"0x{operand[2:]}ull"
        if re.match(r"-?\d", operand):
            return f"({operand.rstrip('U')}ull)"
        return self.symbols[operand]

    def read(self, operand, type=None):
        """Return C for an operand's value, by default as the instruction's own type."""
        type = type or self.type
        if type not in FLOAT_TYPES:
            return f"(({c_type(type)}){self.bits(operand)})"
        value = f"from_{type}({self.bits(operand)})"
        if type == "f32" and "ftz" in self.modifiers:
            return f"flush({value})"
        return value

    @property
    def inputs(self):
        return [self.read(operand) for operand in self.operands[1:]]

    def write(self, value, type=None):
        """Return C that stores a value in the result's register."""
        type = type or self.type
        if type == "pred":
            return self.write_bits(f"({value}) & 1")
        if type not in FLOAT_TYPES:
            return self.write_bits(f"({c_type(type)})({value})")
        if "sat" in self.modifiers:
            value = f"fmin(fmax({value}, 0), 1)"
        if type == "f32" and "ftz" in self.modifiers:
            value = f"flush({value})"
        return self.write_bits(f"to_{type}({value})")

    def write_bits(self, bits):
        return f"{self.bits(self.operands[0])} = {bits};"

    def pointer(self, operand):
        """Return a C pointer for an operand such as `[%rd1+8]`."""
        base, _, offset = operand.strip("[]").partition("+")
        address = f"{self.bits(base)} + ({offset or 0})"
        if "shared" in self.modifiers:
            address = f"thread->shared + (uint32_t)({address})"
        return f"(({c_type(self.type)} *)({address}))"


def as_list(operand):
    return operand if isinstance(operand, list) else [operand]


def load(instruction):
    registers, address = instruction.operands
    pointer = instruction.pointer(address)
    pairs = enumerate(as_list(registers))
    return " ".join(f"{instruction.bits(r)} = {pointer}[{i}];" for i, r in pairs if r != "_")


def store(instruction):
    address, values = instruction.operands
    pointer = instruction.pointer(address)
    pairs = enumerate(as_list(values))
    return " ".join(f"{pointer}[{i}] = {instruction.bits(value)};" for i, value in pairs)


def atomic(instruction):
    """A kernel's threads take turns, so a plain read and write are atomic within it."""
    operands, type = instruction.operands, instruction.type
    has_result = instruction.opcode == "atom"
    address, *values = operands[1:] if has_result else operands
    if "cas" in instruction.modifiers:
        new = f"old == {instruction.read(values[0])} ? {instruction.read(values[1])} : old"
    elif "add" not in instruction.modifiers:
        instruction.refuse()
    elif type in FLOAT_TYPES:
        new = f"to_{type}(from_{type}(old) + {instruction.read(values[0])})"
    else:
        new = f"old + {instruction.read(values[0])}"
    place = f"*{instruction.pointer(address)}"
    statement = f"{c_type(type)} old = {place}; {place} = {new};"
    if has_result:
        statement += instruction.write_bits("old")
    return statement


def convert_address(instruction):
    """All memory but the shared is addressed as on the host."""
    address = instruction.bits(instruction.operands[1])
    if "shared" not in instruction.modifiers:
        return instruction.write_bits(address)
    sign = "-" if "to" in instruction.modifiers else "+"
    return instruction.write_bits(f"{address} {sign} (uint64_t)thread->shared")


def move(instruction):
    """With a list on either side, this cuts a register into parts or joins one from parts."""
    target, source = instruction.operands
    if instruction.type == "pred":
        return instruction.write_bits(f"!!{instruction.bits(source)}")
    parts = max(len(as_list(target)), len(as_list(source)))
    width = bits_of(instruction.type) // parts
    if isinstance(target, list):
        whole = instruction.bits(source)
        cuts = [(part, index * width) for index, part in enumerate(target) if part != "_"]
        return " ".join(f"{instruction.bits(part)} = {whole} >> {shift};" for part, shift in cuts)
    pieces = []
    for index, part in enumerate(as_list(source)):
        pieces.append(f"(uint64_t)(uint{width}_t){instruction.bits(part)} << {index * width}")
    return instruction.write_bits(" | ".join(pieces))


def select(instruction):
    if_true, if_false, condition = map(instruction.bits, instruction.operands[1:])
    return instruction.write_bits(f"{condition} ? {if_true} : {if_false}")


def compare(instruction):
    """With a NaN, a comparison such as `lt` is false, and one such as `ltu` is true."""
    if len(instruction.operands) != 3:
        instruction.refuse()
    how, (a, b) = instruction.modifiers[0], instruction.inputs
    has_nan = f"isunordered({a}, {b})" if instruction.type in FLOAT_TYPES else "0"
    if how == "nan":
        return instruction.write_bits(has_nan)
    if how == "num":
        return instruction.write_bits(f"!{has_nan}")
    if_nan = int(how.endswith("u"))
    return instruction.write_bits(f"{has_nan} ? {if_nan} : {a} {COMPARISONS[how[:2]]} {b}")


def convert(instruction):
    target, source = instruction.types
    value = instruction.read(instruction.operands[1])
    for modifier, function in INTEGER_ROUNDINGS.items():
        if modifier in instruction.modifiers:
            value = f"{function}({value})"
    if source in FLOAT_TYPES and target not in FLOAT_TYPES:
        least = -(2 ** (bits_of(target) - 1)) if target.startswith("s") else 0
        most = least + 2 ** bits_of(target) - 1
        value = f"clamp({value}, {least}.0L, {most}.0L)"
    return instruction.write(value, target)


def multiply(instruction):
    """An integer product keeps its lower half, its upper half, or both. `mad` then adds."""
    type, (a, b, *_) = instruction.type, instruction.inputs
    product = f"(unsigned __int128){a} * {b}"
    if "hi" in instruction.modifiers:
        product = f"({product} >> {bits_of(type)})"
    if "wide" in instruction.modifiers:
        type = f"{type[0]}{2 * bits_of(type)}"
    if instruction.opcode == "mad":
        product += f" + {instruction.read(instruction.operands[3], type)}"
    return instruction.write(product, type)


def shift(instruction):
    """PTX allows a shift by a value's whole width and C does not, so this uses 128 bits."""
    value, distance = instruction.operands[1:]
    distance = instruction.read(distance, "u32")
    operator = "<<" if instruction.opcode == "shl" else ">>"
    limited = f"({distance} < 64 ? {distance} : 64)"
    return instruction.write(f"(__int128){instruction.read(value)} {operator} {limited}")


def funnel_shift(instruction):
    """This shifts two registers as one, and keeps the half that the bits move into."""
    low, high, distance = instruction.inputs
    both = f"((uint64_t){high} << 32 | {low})"
    if "wrap" in instruction.modifiers:
        distance = f"({distance} & 31)"
    else:
        distance = f"({distance} < 32 ? {distance} : 32)"
    if "l" in instruction.modifiers:
        return instruction.write(f"{both} << {distance} >> 32")
    return instruction.write(f"{both} >> {distance}")


SPECIAL_CASES = {
    "atom": atomic,
    "cvt": convert,
    "cvta": convert_address,
    "ld": load,
    "membar": lambda _: "__sync_synchronize();",
    "mov": move,
    "red": atomic,
    "selp": select,
    "setp": compare,
    "shf": funnel_shift,
    "shl": shift,
    "shr": shift,
    "st": store,
}
