"""Static mode: an op is only noted in a program, for an Executor to run."""

import contextlib
import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from oarlock.graph.rules import UNKNOWN, Shape
from oarlock.graph.table import Op
from oarlock.graph.value import Origin, Value, needs_gradient

if TYPE_CHECKING:
    from oarlock.graph.sharding.mesh import Layout, Placement

FORWARD, BACKWARD, OPTIMIZE = "forward", "backward", "optimize"


class Variable(Value):
    """A named value of a program. A length of -1 is whatever the feed makes it."""

    def __init__(self, block: "Block", name: str, shape: Shape, dtype: Any) -> None:
        self.block = block
        self.name = name
        self.dtype = np.dtype(dtype)
        self.stop_gradient = True
        self.is_data = False
        self.persistable = False  # it lives in the scope, from run to run
        self.is_parameter = False
        self.on_host = False  # Python needs its value at every run, so no run puts it on a GPU.
        self.table: Any = None  # if its value is a sparse table and no array, what kind
        self.primal: Variable | None = None  # the one whose gradient this is, or is a part of
        self.role = FORWARD  # of the op that made it
        self.spoilt_by = ""  # a variable that its gradient needs, and a collective has overwritten
        self.annotation: Placement | None = None
        self._lengths = shape
        self._origin = None

    @property
    def _shape(self) -> Shape:
        return self._lengths

    def __bool__(self) -> bool:
        raise TypeError(f"{self.name} has no value while its program is built; fetch it")

    def __iter__(self) -> Iterator[Any]:
        raise TypeError(f"{self.name} cannot be iterated over; index it, or put it in a list")

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{self.shape}"


@dataclass(eq=False)
class Operator:
    """One use of an op."""

    op: Op
    inputs: Sequence[Variable]
    output: Variable
    attrs: dict[str, Any]
    role: str = FORWARD

    @property
    def type(self) -> str:
        return self.op.name

    def __repr__(self) -> str:
        attrs = (f"{name}={_brief(value)}" for name, value in self.attrs.items())
        arguments = ", ".join([*(each.name for each in self.inputs), *attrs])
        return f"{self.output!r} = {self.type}({arguments})"


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return str(list(value) if isinstance(value, tuple) else value)


@dataclass(eq=False, repr=False)
class Block:
    program: "Program"
    vars: dict[str, Variable] = field(default_factory=dict)
    ops: list[Operator] = field(default_factory=list)

    def var(self, name: str) -> Variable:
        if name not in self.vars:
            raise ValueError(f"the program has no variable {name!r}")
        return self.vars[name]

    def all_parameters(self) -> list[Variable]:
        return [each for each in self.vars.values() if each.is_parameter]

    def create(self, name: str, shape: Shape, dtype: Any) -> Variable:
        if name in self.vars:
            raise ValueError(f"the program has a variable {name!r} already; choose another name")
        self.vars[name] = Variable(self, name, shape, dtype)
        return self.vars[name]

    def fresh_name(self, stem: str) -> str:
        """Counted apart from layers, as checkpoints hold those names and must not depend on ops."""
        while (name := _numbered(stem, f"{stem} op")) in self.vars:
            pass
        return name

    def append(
        self,
        op: Op,
        inputs: Sequence[Variable],
        attrs: dict[str, Any],
        output: Variable | None = None,
        role: str = FORWARD,
    ) -> Variable:
        for each in inputs:
            if each.table and not op.takes_tables:
                raise TypeError(f"{op.name} cannot take the sparse table {each.name}; look rows up")
            if each.persistable:  # a layer may serve several programs
                self.vars.setdefault(each.name, each)
            elif self.vars.get(each.name) is not each:
                raise ValueError(f"{each.name} belongs to another program; use its program_guard")
        self.program._check_serial()
        if role == FORWARD:
            role = _role_after(inputs)
        shape = op.shape([each._shape for each in inputs], attrs)
        if op.in_place:
            output = inputs[0]
            for earlier in self.ops if role == FORWARD else ():
                if any(each is output for each in (earlier.output, *earlier.inputs)):
                    earlier.output.spoilt_by = output.name
        elif output is None:
            dtypes = [each.dtype for each in inputs]
            dtype = op.dtype(*dtypes, **attrs) if op.dtype else dtypes[0]
            output = self.create(self.fresh_name(op.name), shape, dtype)
            if role == FORWARD and needs_gradient(op, inputs) and output.dtype.kind == "f":
                output.stop_gradient, output._origin = False, Origin(op, inputs, attrs)
        if not op.in_place:
            output.role = role
        self.vars.setdefault(output.name, output)
        self.ops.append(Operator(op, inputs, output, attrs, role))
        return output


def _role_after(inputs: Sequence[Variable]) -> str:
    """Work on a parameter's gradient, such as clipping, is part of the optimizer's."""
    roles = {OPTIMIZE if x.primal is not None and x.primal.persistable else x.role for x in inputs}
    return max(roles, key=[FORWARD, BACKWARD, OPTIMIZE].index, default=FORWARD)


class Recorder(Protocol):
    """Gets some values of each run of a program."""

    def wanted(self, program: "Program") -> list[Variable]: ...

    def record(self, program: "Program", values: dict[str, Any], feed: dict[str, Any]) -> None: ...


class Program:
    """A list of ops. It has one block, as there is no control flow."""

    def __init__(self) -> None:
        self._block = Block(self)
        self.layout: Layout | None = None  # if it is one rank's part of a sharded program
        self.recorder: Recorder | None = None
        self._fleet_opt: dict[str, Any] | None = None  # Paddle's name for what fleet notes

    def global_block(self) -> Block:
        return self._block

    def list_vars(self) -> list[Variable]:
        return list(self._block.vars.values())

    def all_parameters(self) -> list[Variable]:
        return self._block.all_parameters()

    def clone(self, for_test: bool = False) -> "Program":
        """For testing, it has no backward pass, no optimizer and no dropout."""
        twin, ops = copy.copy(self), self._block.ops
        if for_test:
            twin.recorder = None
            ops = [
                replace(o, attrs={**o.attrs, **o.op.when_testing}) for o in ops if o.role == FORWARD
            ]
        twin._block = Block(twin, dict(self._block.vars), list(ops))
        return twin

    def _check_serial(self) -> None:
        if self.layout:
            raise ValueError("a rank's program takes no more ops; add them before parallelize")

    def __str__(self) -> str:
        block, lines, role = self._block, [], FORWARD
        written = {each.output.name for each in block.ops if not each.op.in_place}
        for each in block.vars.values():
            if each.is_data or (each.persistable and each.name not in written):
                kind = "data" if each.is_data else "parameter" if each.is_parameter else "state"
                placement = self.layout.placements[each.name] if self.layout else each.annotation
                lines.append(f"{each!r} = {kind}{f', {placement}' if placement else ''}")
        for operator in block.ops:
            lines += [f"# {operator.role}"] * (operator.role != role) + [repr(operator)]
            role = operator.role
        return "\n".join(lines)


@dataclass
class _Building:
    main: Program
    startup: Program
    names: Counter[str]
    static: bool = False
    prefix: str = ""


_now = _Building(Program(), Program(), Counter())


@contextlib.contextmanager
def _changed(**fields: Any) -> Iterator[None]:
    before = {name: getattr(_now, name) for name in fields}
    vars(_now).update(fields)
    try:
        yield
    finally:
        vars(_now).update(before)


def program_of(variable: Variable) -> Program:
    """The default one if it has the variable, as a clone shares its original's."""
    current = _now.main
    return (
        current
        if current.global_block().vars.get(variable.name) is variable
        else variable.block.program
    )


def default_main_program() -> Program:
    return _now.main


def default_startup_program() -> Program:
    return _now.startup


def enable_static() -> None:
    _now.static = True


def disable_static() -> None:
    _now.static = False


def in_dynamic_mode() -> bool:
    return not _now.static


def is_being_built() -> bool:
    """Older scripts add to the default program without turning static mode on."""
    return bool(_now.main.global_block().vars)


def static_guard() -> contextlib.AbstractContextManager[None]:
    return _changed(static=True)


def program_guard(
    main_program: Program, startup_program: Program | None = None
) -> contextlib.AbstractContextManager[None]:
    """Inside, static mode is on, and ops go into this program."""
    if not isinstance(main_program, Program):
        raise TypeError(f"program_guard needs a Program, not {type(main_program).__name__}")
    return _changed(main=main_program, startup=startup_program or _now.startup, static=True)


def unique_name(key: str) -> str:
    return _numbered(key, key)


def _numbered(stem: str, counter: str) -> str:
    _now.names[counter] += 1
    return f"{_now.prefix}{stem}_{_now.names[counter] - 1}"


def unique_name_guard(prefix: str | None = None) -> contextlib.AbstractContextManager[None]:
    """Inside, names count from 0 again, so that a model built twice gets the same ones."""
    return _changed(names=Counter(), prefix=prefix or "")


def data(name: str, shape: Sequence[int | None], dtype: Any = "float32") -> Variable:
    """An input, which every run feeds. A length may be None or -1."""
    lengths = tuple(UNKNOWN if length is None else int(length) for length in shape)
    if min(lengths, default=0) < UNKNOWN:
        raise ValueError(f"{name}: a length is -1 or more, unlike {list(shape)}")
    variable = _now.main.global_block().create(name, lengths, dtype or "float32")
    variable.is_data = True
    return variable
