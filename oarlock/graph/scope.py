"""Where parameters and an optimizer's state live between the runs of a program."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from oarlock.graph.tensor import Tensor


class Scope(dict[str, Any]):
    """Arrays by the name of their variable."""

    _before_run: Callable[[], None] | None = None  # for whoever keeps some of them elsewhere

    def find_var(self, name: str) -> "_Held | None":
        return _Held(self[name]) if name in self else None


class _Held(Tensor):
    """Paddle's way to a scope's array: find_var(name).get_tensor()."""

    def get_tensor(self) -> "_Held":
        return self

    def set(self, value: Any, place: object = None) -> None:
        self.set_value(value)


_scopes = [Scope()]


def global_scope() -> Scope:
    return _scopes[-1]


@contextlib.contextmanager
def scope_guard(scope: Scope) -> Iterator[None]:
    _scopes.append(scope)
    try:
        yield
    finally:
        _scopes.pop()
