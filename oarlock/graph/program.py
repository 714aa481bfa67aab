"""Static mode, in which an op is only appended to a program, for an Executor to run later.

The first half of this file defines programs. The second half holds the state of the process that
builds them: the mode, the default programs, and the counters behind generated names.
"""

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from oarlock.graph.mesh import Layout, Placement
from oarlock.graph.rules import UNKNOWN, Shape
from oarlock.graph.table import Op
from oarlock.graph.value import Origin, Value, needs_gradient

# An operator's role says which phase of a training step it belongs to.
FORWARD = "forward"
BACKWARD = "backward"
OPTIMIZE = "optimize"


class Variable(Value):
    """A named value of a program. A length of -1 stands for whatever length the feed gives."""

    def __init__(self, block: "Block", name: str, shape: Shape, dtype: Any) -> None:
        self.block = block
        self.name = name
        self.dtype = np.dtype(dtype)
        self.stop_gradient = True
        self.is_data = False  # whether the feed gives its value
        self.persistable = False  # whether its value stays in the scope from run to run
        self.is_parameter = False
        self.role = FORWARD  # the role of the operator that computes it
        self.annotation: Placement | None = None  # set by shard_tensor
        # If this is true, Python reads the value at every run, so no run puts it on a GPU.
        self.on_host = False
        # If the value is a sparse table instead of an array, this is the table's Kind.
        self.table: Any = None
        # If this variable is the gradient of another, or one term of it, this is that other one.
        self.primal: Variable | None = None
        # If a collective overwrites a variable that the gradient of this variable's op needs,
        # this is the overwritten variable's name.
        self.overwritten_operand = ""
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


def name_of(item: Any) -> Any:
    """Return the name of a variable or a parameter. Anything else is taken to be a name."""
    return getattr(item, "name", item)


def is_parameter_gradient(variable: Variable) -> bool:
    return variable.primal is not None and variable.primal.persistable


@dataclass(eq=False)
class Operator:
    """An operator is one use of an op in a program."""

    op: Op
    inputs: Sequence[Variable]
    output: Variable
    attrs: dict[str, Any]
    role: str = FORWARD

    @property
    def type(self) -> str:
        return self.op.name

    def __repr__(self) -> str:
        arguments = [each.name for each in self.inputs]
        arguments += [f"{name}={_brief(value)}" for name, value in self.attrs.items()]
        return f"{self.output!r} = {self.type}({', '.join(arguments)})"


def _brief(attribute: Any) -> str:
    """Format an attribute for a printed program, with an array as its dtype and shape."""
    if isinstance(attribute, np.ndarray):
        return f"{attribute.dtype}{list(attribute.shape)}"
    if isinstance(attribute, tuple):
        return str(list(attribute))
    return str(attribute)


@dataclass(eq=False, repr=False)
class Block:
    """A block holds a program's variables by name, and its operators in the order that they run."""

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
        """Add a variable, whose name must be new."""
        if name in self.vars:
            raise ValueError(f"the program has a variable {name!r} already; choose another name")
        self.vars[name] = Variable(self, name, shape, dtype)
        return self.vars[name]

    def rename(self, variable: Variable, name: str) -> None:
        self.vars[name] = self.vars.pop(variable.name)
        variable.name = name

    def fresh_name(self, stem: str) -> str:
        """Return an unused name for an op's result, such as `matmul_0`.

        These names have other counters than the layers' names. Checkpoints hold the layers' names,
        which therefore must not depend on the ops in a program.
        """
        while True:
            name = _numbered(stem, counter=f"{stem} op")
            if name not in self.vars:
                return name

    def append(
        self,
        op: Op,
        inputs: Sequence[Variable],
        attrs: dict[str, Any],
        output: Variable | None = None,
        role: str = FORWARD,
    ) -> Variable:
        """Append one use of an op, and return its output.

        The output of an in-place op is its first input. Otherwise it is `output`, or by default a
        new variable.
        """
        for each in inputs:
            self._admit_input(op, each)
        self.program._check_serial()
        if role == FORWARD:
            role = _role_after(inputs)
        shape = op.shape([each._shape for each in inputs], attrs)
        if op.in_place:
            output = inputs[0]
            if role == FORWARD:
                self._note_overwrite(output)
        else:
            if output is None:
                dtype = op.output_dtype([each.dtype for each in inputs], attrs)
                output = self.create(self.fresh_name(op.name), shape, dtype)
                if role == FORWARD and needs_gradient(op, inputs) and output.dtype.kind == "f":
                    output.stop_gradient = False
                    output._origin = Origin(op, inputs, attrs)
            output.role = role
        self.vars.setdefault(output.name, output)
        self.ops.append(Operator(op, inputs, output, attrs, role))
        return output

    def _admit_input(self, op: Op, variable: Variable) -> None:
        """Check that an op of this block may take the variable."""
        if variable.table and not op.takes_tables:
            raise TypeError(f"{op.name} cannot take the sparse table {variable.name}; look rows up")
        if variable.persistable:
            # A layer may serve several programs, so its parameters join each program that it is in.
            self.vars.setdefault(variable.name, variable)
        elif self.vars.get(variable.name) is not variable:
            raise ValueError(f"{variable.name} belongs to another program; use its program_guard")

    def _note_overwrite(self, variable: Variable) -> None:
        """Mark the results of all earlier ops whose gradients would need the old value."""
        for earlier in self.ops:
            if any(each is variable for each in (earlier.output, *earlier.inputs)):
                earlier.output.overwritten_operand = variable.name


def _role_after(inputs: Sequence[Variable]) -> str:
    """Return the role of an op that the user applies: the latest phase among its inputs.

    Work on a parameter's gradient, such as clipping, counts as part of the optimizer.
    """
    if any(each.role == OPTIMIZE or is_parameter_gradient(each) for each in inputs):
        return OPTIMIZE
    if any(each.role == BACKWARD for each in inputs):
        return BACKWARD
    return FORWARD


class Recorder(Protocol):
    """A recorder receives some values from each run of a program, as fleet's dumps do."""

    def wanted(self, program: "Program") -> list[Variable]:
        """Return the variables to fetch in the run that is about to start."""

    def record(self, program: "Program", values: dict[str, Any], feed: dict[str, Any]) -> None:
        """Take the wanted variables' values by name, and the feed, after the run."""


class Program:
    """A program is a list of ops. It has one block, because there is no control flow."""

    def __init__(self) -> None:
        self._block = Block(self)
        self.layout: Layout | None = None  # set if this is one rank's part of a sharded program
        self.recorder: Recorder | None = None
        self._fleet_opt: dict[str, Any] | None = None  # fleet's options, under Paddle's name

    def global_block(self) -> Block:
        return self._block

    def list_vars(self) -> list[Variable]:
        return list(self._block.vars.values())

    def all_parameters(self) -> list[Variable]:
        return self._block.all_parameters()

    def clone(self, for_test: bool = False) -> "Program":
        """Return a program with the same variables and its own list of ops.

        A clone for testing has no backward pass, no optimizer and no dropout.
        """
        clone = copy.copy(self)
        operators = list(self._block.ops)
        if for_test:
            clone.recorder = None
            operators = [_for_testing(each) for each in operators if each.role == FORWARD]
        clone._block = Block(clone, dict(self._block.vars), operators)
        return clone

    def _check_serial(self) -> None:
        """Raise an error if this is one rank's part of a sharded program, which cannot change."""
        if self.layout:
            raise ValueError("a rank's program takes no more ops; add them before parallelize")

    def __str__(self) -> str:
        """List the values that come from the feed or the scope, and then the operators."""
        block = self._block
        computed = {each.output.name for each in block.ops if not each.op.in_place}
        lines = []
        for variable in block.vars.values():
            if variable.is_data or (variable.persistable and variable.name not in computed):
                lines.append(self._declaration(variable))
        role = FORWARD
        for operator in block.ops:
            if operator.role != role:
                role = operator.role
                lines.append(f"# {role}")
            lines.append(repr(operator))
        return "\n".join(lines)

    def _declaration(self, variable: Variable) -> str:
        if variable.is_data:
            kind = "data"
        elif variable.is_parameter:
            kind = "parameter"
        else:
            kind = "state"
        placement = variable.annotation
        if self.layout:
            placement = self.layout.placements[variable.name]
        if placement:
            return f"{variable!r} = {kind}, {placement}"
        return f"{variable!r} = {kind}"


def _for_testing(operator: Operator) -> Operator:
    return replace(operator, attrs={**operator.attrs, **operator.op.when_testing})


class Tracer(Protocol):
    """A tracer records eager calls, to make them again in static mode. Compat's guard needs that.

    Each function that gives a new tensor in one mode, and a variable in the other, goes through
    `state.tracer` if there is one.
    """

    def record(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Make this call with no tracer, remember it, and return its result."""

    def replay_as(self, tensor: Any, call: Callable[[], Any]) -> None:
        """Note that in static mode this call stands for the one that has made the tensor."""


@dataclass
class _BuildState:
    """Says where new ops go, and how new layers and variables are named."""

    main: Program
    startup: Program  # the program that gives the parameters their first values
    name_counts: Counter[str]
    static: bool = False
    name_prefix: str = ""
    tracer: Tracer | None = None
    on_static_call: Callable[[], None] | None = None


state = _BuildState(Program(), Program(), Counter())


@contextlib.contextmanager
def _changed_state(**fields: Any) -> Iterator[None]:
    """Change some fields of the build state for the length of a `with` block."""
    before = {name: getattr(state, name) for name in fields}
    vars(state).update(fields)
    try:
        yield
    finally:
        vars(state).update(before)


def program_of(variable: Variable) -> Program:
    """Return the program that further ops on a variable belong in.

    A clone shares its original's variables, so the default program wins if it has the variable.
    """
    if state.main.global_block().vars.get(variable.name) is variable:
        return state.main
    return variable.block.program


def default_main_program() -> Program:
    """Return the program that ops are appended to."""
    return state.main


def default_startup_program() -> Program:
    """Return the program that gives new parameters their first values."""
    return state.startup


def enable_static() -> None:
    """Make new layers and constants part of the default programs, instead of eager tensors."""
    state.static = True


def disable_static() -> None:
    """Go back to eager mode."""
    state.static = False


def in_dynamic_mode() -> bool:
    """Say whether the process is in eager mode, which Paddle calls dynamic."""
    return not state.static


def is_being_built() -> bool:
    """Say whether the default program has any variables.

    Older scripts add to the default program without turning static mode on.
    """
    return bool(state.main.global_block().vars)


def traced_by(tracer: Tracer | None) -> contextlib.AbstractContextManager[None]:
    """Use this tracer, or none, in a `with` block."""
    return _changed_state(tracer=tracer)


def on_static_call(listener: Callable[[], None]) -> None:
    """Have `note_static_call` call this function. Compat's `program_guard` needs it."""
    state.on_static_call = listener


def note_static_call() -> None:
    """Report that the script has made a call which makes sense only for a program."""
    if state.on_static_call and in_dynamic_mode():
        state.on_static_call()


def static_guard() -> contextlib.AbstractContextManager[None]:
    """Turn static mode on for a `with` block."""
    return _changed_state(static=True)


def program_guard(
    main_program: Program, startup_program: Program | None = None
) -> contextlib.AbstractContextManager[None]:
    """Turn static mode on for a `with` block, and make these the default programs there."""
    return default_programs(main_program, startup_program, static=True)


def default_programs(
    main: Program, startup: Program | None, **more_state: Any
) -> contextlib.AbstractContextManager[None]:
    """Make these the default programs in a `with` block, which by itself leaves the mode alone."""
    if not isinstance(main, Program):
        raise TypeError(f"program_guard needs a Program, not {type(main).__name__}")
    return _changed_state(main=main, startup=startup or state.startup, **more_state)


def unique_name(key: str) -> str:
    """Return the next of the names `key_0`, `key_1` and so on."""
    return _numbered(key, counter=key)


def _numbered(stem: str, counter: str) -> str:
    number = state.name_counts[counter]
    state.name_counts[counter] += 1
    return f"{state.name_prefix}{stem}_{number}"


def unique_name_guard(prefix: str | None = None) -> contextlib.AbstractContextManager[None]:
    """Count names from 0 in a `with` block, so that a model built twice gets the same names."""
    return _changed_state(name_counts=Counter(), name_prefix=prefix or "")


def data(name: str, shape: Sequence[int | None], dtype: Any = "float32") -> Variable:
    """Declare an input, which every run must feed. A length of None or -1 allows any length.

    Declaring the same input again returns the same variable.
    """
    note_static_call()
    lengths = tuple(_declared_length(length) for length in shape)
    if any(length < UNKNOWN for length in lengths):
        raise ValueError(f"{name}: a length is -1 or more, unlike {list(shape)}")
    block = state.main.global_block()
    dtype = np.dtype(dtype or "float32")
    earlier = block.vars.get(name)
    if earlier is not None and earlier.is_data:
        if earlier._shape != lengths or earlier.dtype != dtype:
            raise ValueError(
                f"the program has the input {earlier!r} already; "
                f"choose another name for one of {dtype}{list(lengths)}"
            )
        return earlier
    variable = block.create(name, lengths, dtype)
    variable.is_data = True
    return variable


def _declared_length(length: int | None) -> int:
    if length is None:
        return UNKNOWN
    return int(length)
