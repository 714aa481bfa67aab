"""Scopes, which hold parameters and an optimizer's state between the runs of a program."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from oarlock.errors import Error
from oarlock.graph import devices
from oarlock.graph.tensor import Tensor, as_array


class Scope(dict[str, Any]):
    """A scope maps the name of each persistable variable to its array or its sparse table."""

    # The executor calls this before each run. Fleet sets it, because it keeps values on servers.
    _before_run: Callable[[], None] | None = None

    def find_var(self, name: str) -> "_ScopeTensor | None":
        """Return a tensor that shares memory with the named array, or None if there is none."""
        if name not in self:
            return None
        return self.var(name)

    def var(self, name: str) -> "_ScopeTensor":
        """Do the same as `find_var`, but also for a name that has no value until it is `set`."""
        return _ScopeTensor(self, name)


class _ScopeTensor(Tensor):
    """Supports Paddle's way to a scope's array: `scope.find_var(name).get_tensor().set(value)`.

    It always stands for the name's present value, because a run may replace the array.
    """

    def __init__(self, scope: Scope, name: str) -> None:
        self._scope = scope
        self._name = name
        self.stop_gradient = True
        self._origin = None

    @property
    def array(self) -> Any:
        return value_in(self._scope, self._name)

    def get_tensor(self) -> "_ScopeTensor":
        return self

    def set(self, value: Any, place: object = None) -> None:
        if self._name in self._scope:
            self.set_value(value)
        else:
            self._scope[self._name] = devices.as_numpy(as_array(value)).copy()

    def _get_dims(self) -> list[int]:
        return self.shape


def value_in(scope: Scope, name: str) -> Any:
    """Return a variable's value, or raise an error that asks for the startup program."""
    if name not in scope:
        raise Error(f"{name!r} has no value in this scope; run the startup program first")
    return scope[name]


_scopes = [Scope()]


def global_scope() -> Scope:
    """Return the scope that a run uses if it is given no other."""
    return _scopes[-1]


@contextlib.contextmanager
def scope_guard(scope: Scope) -> Iterator[None]:
    """Make this the global scope for a `with` block."""
    _scopes.append(scope)
    try:
        yield
    finally:
        _scopes.pop()
