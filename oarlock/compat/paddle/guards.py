"""Paddle's `program_guard`, which leaves eager code eager, and still builds programs.

Without `enable_static`, Paddle runs the block of a `program_guard` eagerly. But some scripts are
written for oarlock's own guard, which turns static mode on. The two kinds begin alike:

    with program_guard(main, startup):
        layer = Linear(2, 3)
        y = layer(static.data("x", [-1, 2]))  # Paddle refuses this in eager mode.

So a block starts eagerly, and each tensor keeps a note of how it was made. At the first call that
makes sense only for programs, those tensors turn into variables, and from then on every guard
turns static mode on.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from oarlock.graph import dispatch, program, randomness
from oarlock.graph.program import Program, Variable
from oarlock.graph.table import Op
from oarlock.graph.tensor import Tensor, compute
from oarlock.train import parameter
from oarlock.train.nn import embedding, layer
from oarlock.train.optimizer.base import optimizers_of
from oarlock.train.optimizer.flat import FlatState
from oarlock.train.sparse.lookup import make_table
from oarlock.train.sparse.table import make_kind

# A note keeps an op's inputs alive. So past this many tensors, only parameters keep theirs.
_MAX_NOTES = 1000


class _Notes:
    """Knows the tensors that guards have made eagerly, and can make them again as variables."""

    def __init__(self) -> None:
        self.parameters: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.others: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._notes_others = True
        self._numbers = itertools.count()
        self._rewind: Callable[[], None] | None = None

    def taking(self) -> contextlib.ExitStack:
        """Take notes until the result is closed. Eager code outside guards pays nothing for it."""
        stack = contextlib.ExitStack()
        for owner, name, replacement in [
            (Tensor, "__init__", lambda *arguments, **options: self._init(*arguments, **options)),
            (dispatch, "compute", self._compute),
            (layer, "make_parameter", self._make_parameter),
            (embedding, "scale_first_value", self._scale_first_value),
        ]:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        return stack

    def keep_only_parameters(self) -> None:
        """Let all other tensors stay eager, so that a program refuses them."""
        self._notes_others = False
        for tensor in list(self.others.values()):
            tensor._made_by = None
        self.others.clear()

    def make_variables(self) -> None:
        if self._rewind:
            self._rewind()
        parameters = list(self.parameters.values())
        for optimizer in optimizers_of(parameters):
            optimizer._state = FlatState([], optimizer._kind)
        for each in parameters:
            with program.program_guard(*each._programs):
                _turn_into(each, _parameter_variable(each))
        for each in list(self.others.values()):
            op, inputs, attrs = each._made_by or (dispatch.CONSTANT, (), {"values": each.numpy()})
            if all(isinstance(value, Variable) for value in inputs):
                with program.program_guard(*each._programs):
                    _turn_into(each, dispatch.apply(op, *inputs, **attrs))

    def _init(self, tensor: Any, *arguments: Any, **options: Any) -> None:
        _init_tensor(tensor, *arguments, **options)
        if len(self.others) >= _MAX_NOTES:
            self.keep_only_parameters()
        if self._notes_others and type(tensor) is Tensor:
            self._add(self.others, tensor)

    def _add(self, tensors: WeakValueDictionary[int, Any], tensor: Any) -> None:
        tensor._programs = program.default_main_program(), program.default_startup_program()
        tensor._made_by = None
        tensors[next(self._numbers)] = tensor

    def _compute(self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Tensor:
        tensor: Any = compute(op, inputs, attrs)
        if self._notes_others:
            tensor._made_by = op, inputs, attrs
        return tensor  # type: ignore[no-any-return]

    def _make_parameter(
        self, name: str, shape: Any, dtype: Any, initializer: Any, trainable: bool
    ) -> Any:
        if self._rewind is None:
            # The startup program draws the first values again, and a seed must give the same ones.
            bits = randomness.generator().bit_generator
            self._rewind = partial(setattr, bits, "state", bits.state)
        made = parameter.make_parameter(name, shape, dtype, initializer, trainable)
        if isinstance(made, Tensor):
            self._add(self.parameters, made)
            vars(made).update(_made_by=initializer, _factors=None)
        return made

    def _scale_first_value(self, weight: Any, factors: Any) -> None:
        parameter.scale_first_value(weight, factors)
        weight._factors = factors


_init_tensor = Tensor.__init__
_notes: _Notes | None = _Notes()  # This is None once the script has shown that it builds programs.
_outermost: contextlib.ExitStack | None = None  # This belongs to the open guard that takes notes.


@contextlib.contextmanager
def program_guard(main_program: Program, startup_program: Program | None = None) -> Iterator[None]:
    """Make these the default programs in a `with` block. As in Paddle, eager code stays eager."""
    global _outermost
    with program.default_programs(main_program, startup_program):
        if _notes is None:
            with program.static_guard():
                yield
        elif _outermost is not None or not program.in_dynamic_mode():
            yield
        else:
            try:
                with _notes.taking() as _outermost:
                    yield
            finally:
                _outermost = None


def note_eager_collective() -> None:
    """Give up on all but the parameters, because no note says what a collective has written."""
    if _notes is not None and _outermost is not None:
        _notes.keep_only_parameters()


def _begin_static_mode() -> None:
    """Make it as if every guard so far had turned static mode on."""
    global _notes
    notes = _notes
    if notes is None or not (_outermost or notes.parameters or notes.others):
        return
    _notes = None
    if _outermost is not None:
        _outermost.close()  # This stops the notes.
        _outermost.enter_context(program.static_guard())
    notes.make_variables()


def _parameter_variable(weight: Any) -> Any:
    """Add an eager parameter to the default programs, as its layer does in static mode."""
    dtype = weight.array.dtype
    if weight._is_sparse:
        kind = make_kind(weight.shape, dtype, weight._made_by, bounded=True)
        return make_table(weight.name, kind, weight.trainable)
    variable = parameter.make_parameter(weight.name, weight.shape, dtype, weight._made_by)
    if weight._factors is not None:
        parameter.scale_first_value(variable, weight._factors)
    return variable


def _turn_into(tensor: Any, variable: Variable) -> None:
    """Make the script's object be the new variable, also in the programs that refer to that."""
    for owner in tensor._programs:
        block = owner.global_block()
        if block.vars.get(variable.name) is variable:
            block.vars[variable.name] = tensor
        for operator in block.ops:
            operator.inputs = [tensor if each is variable else each for each in operator.inputs]
            if operator.output is variable:
                operator.output = tensor
    del tensor.array, tensor._programs, tensor._made_by
    tensor.__class__ = Variable
    vars(tensor).update(vars(variable), stop_gradient=tensor.stop_gradient)


def install() -> None:
    program.on_static_call(_begin_static_mode)
