"""The object that holds the keywords of `recover`."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any


class State:
    """What `recover` passes to the function. It has an attribute for each keyword."""

    __slots__ = ("__dict__", "_on_step", "_step")

    def __init__(self, step: int, values: dict[str, Any]) -> None:
        self._on_step: Callable[[int], None] | None = None
        self._step = step
        vars(self).update(values)

    @property
    def step(self) -> int:
        """How many steps are finished. Setting it marks the point that a recovery goes back to."""
        return self._step

    @step.setter
    def step(self, step: int) -> None:
        self._step = check_step(step)
        if self._on_step:
            self._on_step(self._step)

    def __repr__(self) -> str:
        return f"<state at step {self._step}: {', '.join(vars(self)) or 'nothing else'}>"

    def __reduce__(self) -> Any:
        return State, (self._step, vars(self))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...


def check_step(step: Any) -> int:
    try:
        return operator.index(step)
    except TypeError:
        raise TypeError(
            f"step counts the finished steps, and must be an int, not {step!r}"
        ) from None
