"""What eager tensors and a program's variables share: a base class and the backward walk."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from oarlock.graph.table import Op

F = TypeVar("F", bound=Callable[..., Any])


class _GradMode(threading.local):
    """Says for each thread whether new results record their origin."""

    enabled = True


_grad_mode = _GradMode()


@contextlib.contextmanager
def grad_enabled(enabled: bool) -> Iterator[None]:
    """Say whether the results that this thread makes in a `with` block can have a gradient."""
    before = _grad_mode.enabled
    _grad_mode.enabled = enabled
    try:
        yield
    finally:
        _grad_mode.enabled = before


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """Give no gradient to the results that this thread makes in a `with` block.

    `no_grad()` also works as a decorator.
    """
    with grad_enabled(False):
        yield


class Origin(NamedTuple):
    """An origin records how a value was computed, which is all that its gradient needs."""

    op: Op
    inputs: Sequence[Any]
    attrs: dict[str, Any]


class Value:
    """The base of Tensor and Variable. The files in ops/ attach its operators and most methods."""

    __array_ufunc__ = None  # This makes `array + value` call the value's operator, not NumPy's.

    stop_gradient: bool
    _origin: Origin | None  # None for a leaf, and for a value that needs no gradient

    def _inputs(self) -> Sequence[Any]:
        """Return the inputs of the origin, as they were when the op ran."""
        assert self._origin
        return self._origin.inputs

    @property
    def _shape(self) -> tuple[int, ...]:
        """Return the shape as a tuple. The public `shape` is a list, as in Paddle."""
        raise NotImplementedError

    @property
    def shape(self) -> list[int]:
        return list(self._shape)

    @property
    def ndim(self) -> int:
        return len(self._shape)

    if TYPE_CHECKING:
        # Type checkers cannot see the attached methods.
        def __getattr__(self, name: str) -> Any: ...


def method(*aliases: str) -> Callable[[F], F]:
    """Return a decorator that also makes a function a method of every Value.

    The method has the function's own name, and each of the aliases.
    """

    def attach(function: F) -> F:
        for name in (function.__name__, *aliases):
            setattr(Value, name, function)
        return function

    return attach


def needs_gradient(op: Op, inputs: Sequence[Any]) -> bool:
    """Say whether a gradient can flow from this op's result to any of its inputs."""
    if _grad_mode.enabled:
        for index, each in enumerate(inputs):
            if not each.stop_gradient and op.gradient(index):
                return True
    return False


def walk(
    loss: Value,
    seed: Any,
    differentiate: Callable[[Any, int, Any], Any],
    add: Callable[[Any, Any], Any],
) -> Iterator[tuple[Any, Any]]:
    """Yield each value that the loss depends on with its gradient, as soon as that is complete.

    The caller supplies the arithmetic, so gradients can be arrays in eager mode and new variables
    in static mode. `seed` is the gradient of the loss itself. `differentiate(value, index, grad)`
    returns the term that input number `index` of the value's op gets, given the value's gradient.
    `add` sums two terms, for an input that has several uses.

    The walk does not recurse, so a graph may be of any depth.
    """
    # Values are keyed by id(), because their == is an op.
    sources, uses_left = _trace(loss)
    gradients = {id(loss): seed}
    complete = [loss]
    while complete:
        value = complete.pop()
        gradient = gradients.pop(id(value))
        for index, source in sources.pop(id(value)):
            key = id(source)
            term = differentiate(value, index, gradient)
            if key in gradients:
                gradients[key] = add(gradients[key], term)
            else:
                gradients[key] = term
            uses_left[key] -= 1
            if uses_left[key] == 0:
                complete.append(source)
        yield value, gradient


def _trace(loss: Value) -> tuple[dict[int, list[tuple[int, Any]]], dict[int, int]]:
    """Find every value that the loss depends on, and return two dictionaries by the value's id.

    The first has the value's sources: the inputs that its gradient flows to, with their indices.
    The second counts how often the value is a source of another.
    """
    sources: dict[int, list[tuple[int, Any]]] = {}
    uses = {id(loss): 0}
    to_visit = [loss]
    while to_visit:
        value = to_visit.pop()
        own_sources = sources[id(value)] = []
        if value._origin is None:
            continue
        op = value._origin.op
        for index, source in enumerate(value._inputs()):
            if source.stop_gradient or not op.gradient(index):
                continue
            own_sources.append((index, source))
            if id(source) in uses:
                uses[id(source)] += 1
            else:
                uses[id(source)] = 1
                to_visit.append(source)
    return sources, uses
