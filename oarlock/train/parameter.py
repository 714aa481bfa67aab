"""Parameters, and the flat buffers that let one kernel or one collective serve many of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from oarlock.graph import program
from oarlock.graph.devices import library_of, working_on
from oarlock.graph.dispatch import as_shape
from oarlock.graph.ops.sources import ASSIGN
from oarlock.graph.tensor import Tensor
from oarlock.graph.value import no_grad
from oarlock.train.regularizer import Regularizer, checked

# These are the states of a parameter's gradient. They are plain integers, because every step tests
# them for every parameter, and an enum's members are slower to look up.
GRAD_NONE = 0  # There is no gradient.
GRAD_ZERO = 1  # The gradient is zero, but the zeros are written only when something reads them.
GRAD_WRITTEN = 2  # The gradient's array holds the gradient.

Initializer = Callable[[tuple[int, ...], Any], Any]


@dataclass
class ParamAttr:
    """Holds the options of one parameter. Layers take it as `weight_attr` or `bias_attr`."""

    name: str | None = None
    initializer: Initializer | None = None
    learning_rate: float = 1.0  # This multiplies the optimizer's.
    regularizer: Regularizer | None = None  # This replaces the optimizer's `weight_decay`.
    trainable: bool = True
    # This is keyword-only, because Paddle's next positional argument means something else.
    need_clip: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        self.learning_rate = checked("learning_rate", self.learning_rate)
        if self.regularizer is not None and not isinstance(self.regularizer, Regularizer):
            raise TypeError(f"a regularizer is an L1Decay or an L2Decay, not {self.regularizer!r}")

    def _apply_to(self, parameter: Any) -> Any:
        """Give a parameter of either mode the options that optimizers read, and return it."""
        parameter.optimize_attr = {"learning_rate": self.learning_rate}
        parameter.regularizer = self.regularizer
        parameter.need_clip = self.need_clip
        return parameter


class Parameter(Tensor):
    """A parameter is a named tensor that an optimizer trains.

    Its gradient stays in one array, which each backward pass writes again. Clearing the gradient
    only changes `_grad_state`.
    """

    def __init__(self, array: Any, name: str, trainable: bool = True) -> None:
        super().__init__(array, stop_gradient=not trainable)
        self.name = name
        # A ParamAttr sets these three, and a script may change them later.
        self.optimize_attr = {"learning_rate": 1.0}
        self.regularizer: Regularizer | None = None
        self.need_clip = True
        self._is_sparse = False  # whether it is the weight of an Embedding with `sparse=True`
        self._paddle_name: str | None = None  # what Paddle would call it, if that is not `name`
        self._buffer: FlatBuffer | None = None
        self._span = slice(0, 0)  # its position in that buffer
        self._grad_state = GRAD_NONE

    @property
    def trainable(self) -> bool:
        return not self.stop_gradient

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self.stop_gradient = not trainable

    @property
    def grad(self) -> Tensor | None:
        if self._grad_state == GRAD_NONE:
            return None
        self._write_pending_zeros()
        return Tensor(self._grad)

    def clear_grad(self, set_to_zero: bool = True) -> None:
        if set_to_zero and self._grad_state != GRAD_NONE:
            self._grad_state = GRAD_ZERO
        else:
            self._grad_state = GRAD_NONE

    def _write_pending_zeros(self) -> None:
        """Fill the gradient's array with zeros, unless it holds a gradient."""
        if self._grad_state != GRAD_WRITTEN:
            with working_on(self._grad):
                self._grad[...] = 0
            self._grad_state = GRAD_WRITTEN

    def _gradient_buffer(self) -> Any:
        if self._grad_state == GRAD_WRITTEN:
            return None
        return self._grad

    def _accumulate(self, gradient: Any) -> None:
        if self._grad is None:
            self._grad = library_of(self.array).empty(self._shape, self.dtype)
        if self._grad_state == GRAD_WRITTEN:
            self._grad += gradient
        elif gradient is not self._grad:  # A kernel may have written it straight into the array.
            self._grad[...] = gradient
        self._grad_state = GRAD_WRITTEN

    def __reduce__(self) -> Any:
        names = ("optimize_attr", "regularizer", "need_clip", "_is_sparse", "_paddle_name")
        options = {name: getattr(self, name) for name in names}
        return Parameter, (self.array, self.name, self.trainable), options


class FlatBuffer:
    """Holds parameters of one dtype and place end to end in one array, and their gradients too.

    Making a buffer moves the parameters into it: their arrays become views of `weights` and
    `gradients`. The caller may supply the array for the gradients.
    """

    def __init__(self, parameters: Sequence[Parameter], gradients: Any = None) -> None:
        first = parameters[0]
        length = sum(each.size for each in parameters)
        with first.place.entered():
            xp = library_of(first.array)
            self.weights = xp.empty(length, first.dtype)
            if gradients is None:
                gradients = xp.empty(length, first.dtype)
            self.gradients = gradients
            start = 0
            for each in parameters:
                self._adopt(each, slice(start, start + each.size))
                start += each.size

    def _adopt(self, parameter: Parameter, span: slice) -> None:
        weight = self.weights[span].reshape(parameter._shape)
        gradient = self.gradients[span].reshape(parameter._shape)
        weight[...] = parameter.array
        if parameter._grad_state == GRAD_WRITTEN:
            gradient[...] = parameter._grad
        parameter.array = weight
        parameter._grad = gradient
        parameter._buffer = self
        parameter._span = span


def by_dtype_and_place(parameters: Iterable[Parameter]) -> list[list[Parameter]]:
    """Sort parameters into the lists that can share a flat buffer."""
    lists: dict[object, list[Parameter]] = {}
    for each in parameters:
        lists.setdefault((each.dtype, each.place), []).append(each)
    return list(lists.values())


def make_parameter(
    name: str, shape: Any, dtype: Any, initializer: Initializer, trainable: bool = True
) -> Any:
    """Return a new Parameter, or in static mode a variable that the startup program fills."""
    if program.state.tracer:
        return program.state.tracer.record(
            make_parameter, name, shape, dtype, initializer, trainable
        )
    if program.in_dynamic_mode():
        with no_grad():
            return Parameter(initializer(as_shape(shape), dtype).array, name, trainable)
    variable = make_state(name, shape, dtype, initializer)
    variable.is_parameter = True
    variable.stop_gradient = not trainable
    return variable


def make_state(name: str, shape: Any, dtype: Any, initializer: Initializer) -> program.Variable:
    """Add a persistable variable to the main program, and its first value to the startup one."""
    variable = program.default_main_program().global_block().create(name, as_shape(shape), dtype)
    variable.persistable = True
    startup = program.default_startup_program()
    with program.program_guard(startup):
        first_value = initializer(variable._shape, dtype)
        startup.global_block().append(ASSIGN, [first_value], {}, output=variable)
    return variable
