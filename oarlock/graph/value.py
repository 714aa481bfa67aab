"""What eager tensors and a program's variables share, including the backward walk."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from oarlock.graph.table import Op

F = TypeVar("F", bound=Callable[..., Any])


class _Mode(threading.local):
    taping = True


_mode = _Mode()


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """Also a decorator. Results made inside need no gradient."""
    before, _mode.taping = _mode.taping, False
    try:
        yield
    finally:
        _mode.taping = before


class Origin(NamedTuple):
    op: Op
    inputs: Sequence[Any]
    attrs: dict[str, Any]


class Value:
    """Its operators and most of its methods are attached in ops/."""

    __array_ufunc__ = None  # so that NumPy's operators defer to these

    stop_gradient: bool
    _origin: Origin | None

    @property
    def _shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def shape(self) -> list[int]:
        return list(self._shape)

    @property
    def ndim(self) -> int:
        return len(self._shape)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def method(*names: str) -> Callable[[F], F]:
    """Makes a function a method of every Value too: under its own name, and these."""

    def attach(function: F) -> F:
        for name in (function.__name__, *names):
            setattr(Value, name, function)
        return function

    return attach


def walk(
    loss: Value,
    seed: Any,
    differentiate: Callable[[Any, int, Any], Any],
    add: Callable[[Any, Any], Any],
) -> Iterator[tuple[Any, Any]]:
    """Each value that the loss depends on, with its gradient, as soon as that is complete.

    `differentiate(value, index, dy)` gives the part that one input of a value's op gets.
    """
    sources: dict[int, list[tuple[int, Any]]] = {}
    uses = {id(loss): 0}
    unseen = [loss]
    while unseen:
        value = unseen.pop()
        sources[id(value)] = found = _sources(value._origin) if value._origin else []
        for _, source in found:
            if id(source) not in uses:
                unseen.append(source)
            uses[id(source)] = uses.get(id(source), 0) + 1

    gradients, complete = {id(loss): seed}, [loss]
    while complete:
        value = complete.pop()
        dy = gradients.pop(id(value))
        for index, source in sources.pop(id(value)):
            key, part = id(source), differentiate(value, index, dy)
            gradients[key] = add(gradients[key], part) if key in gradients else part
            uses[key] -= 1
            if not uses[key]:
                complete.append(source)
        yield value, dy


def _sources(origin: Origin) -> list[tuple[int, Any]]:
    op, inputs, _ = origin
    return [(i, each) for i, each in enumerate(inputs) if not each.stop_gradient and op.gradient(i)]


def needs_gradient(op: Op, inputs: Sequence[Any]) -> bool:
    return _mode.taping and any(
        not each.stop_gradient and op.gradient(i) for i, each in enumerate(inputs)
    )
