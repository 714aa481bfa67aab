"""Parameters, and the flat buffers that let one call serve many of them."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from oarlock.graph import program
from oarlock.graph.devices import library_of, working_on
from oarlock.graph.dispatch import as_shape
from oarlock.graph.ops.sources import ASSIGN
from oarlock.graph.tensor import Tensor
from oarlock.graph.value import no_grad

# Whether a gradient exists. One that is ZERO is written only if somebody reads it.
NONE, ZERO, SET = range(3)

Initializer = Callable[[tuple[int, ...], Any], Any]


class Parameter(Tensor):
    """Its gradient has a fixed place, which each backward pass writes again."""

    def __init__(self, array: Any, name: str, trainable: bool = True) -> None:
        super().__init__(array, not trainable)
        self.name = name
        self._flat: Flat | None = None
        self._span = 0, 0  # in it
        self._has = NONE

    @property
    def trainable(self) -> bool:
        return not self.stop_gradient

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self.stop_gradient = not trainable

    @property
    def grad(self) -> Tensor | None:
        if self._has == NONE:
            return None
        self._write_zeros()
        return Tensor(self._grad)

    def clear_grad(self, set_to_zero: bool = True) -> None:
        self._has = ZERO if set_to_zero and self._has else NONE

    def _write_zeros(self) -> None:
        """If there is nothing better."""
        if self._has != SET:
            with working_on(self._grad):
                self._grad[...] = 0
            self._has = SET

    def _gradient_buffer(self) -> Any:
        return None if self._has == SET else self._grad

    def _accumulate(self, gradient: Any) -> None:
        if self._grad is None:
            self._grad = library_of(self.array).empty(self._shape, self.dtype)
        if self._has == SET:
            self._grad += gradient
        elif gradient is not self._grad:
            self._grad[...] = gradient
        self._has = SET

    def __reduce__(self) -> Any:
        return Parameter, (self.array, self.name, self.trainable)


class Flat:
    """Moves parameters of one dtype and place end to end, and their gradients likewise."""

    def __init__(self, parameters: Sequence[Parameter], gradients: Any = None) -> None:
        first = parameters[0]
        bounds = [0, *itertools.accumulate(each.size for each in parameters)]
        with first.place.entered():
            xp = library_of(first.array)
            self.weights = xp.empty(bounds[-1], first.dtype)
            self.gradients = xp.empty(bounds[-1], first.dtype) if gradients is None else gradients
            for each, (start, stop) in zip(parameters, itertools.pairwise(bounds), strict=True):
                weight = self.weights[start:stop].reshape(each._shape)
                gradient = self.gradients[start:stop].reshape(each._shape)
                weight[...] = each.array
                if each._has == SET:
                    gradient[...] = each._grad
                each.array, each._grad, each._flat, each._span = (
                    weight,
                    gradient,
                    self,
                    (start, stop),
                )


def by_kind(parameters: Iterable[Parameter]) -> list[list[Parameter]]:
    """Those that can share a flat buffer."""
    kinds: dict[object, list[Parameter]] = {}
    for each in parameters:
        kinds.setdefault((each.dtype, each.place), []).append(each)
    return list(kinds.values())


def make_parameter(
    name: str, shape: Any, dtype: Any, initializer: Initializer, trainable: bool = True
) -> Any:
    """In static mode, a variable that the startup program fills."""
    if program.in_dynamic_mode():
        with no_grad():
            return Parameter(initializer(as_shape(shape), dtype).array, name, trainable)
    variable = make_state(name, shape, dtype, initializer)
    variable.is_parameter, variable.stop_gradient = True, not trainable
    return variable


def make_state(name: str, shape: Any, dtype: Any, initializer: Initializer) -> program.Variable:
    block, startup = (
        program.default_main_program().global_block(),
        program.default_startup_program(),
    )
    variable = block.create(name, as_shape(shape), dtype)
    variable.persistable = True
    with program.program_guard(startup):
        startup.global_block().append(ASSIGN, [initializer(variable._shape, dtype)], {}, variable)
    return variable


def rescale(parameter: Any, factors: Any) -> None:
    """Multiplies the value that a new parameter starts with."""
    with no_grad():
        if isinstance(parameter, Parameter):
            parameter.set_value(parameter * factors)
            return
        with program.program_guard(startup := program.default_startup_program()):
            startup.global_block().append(ASSIGN, [parameter * factors], {}, parameter)
