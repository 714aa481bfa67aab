"""Remembers the state as it was at the last *commit*, which is an assignment to `state.step`."""

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from oarlock import interrupts
from oarlock.kernels import observation
from oarlock.recovery import models
from oarlock.recovery.packing import ATOMS
from oarlock.recovery.parts import Part

Digests = dict[str, tuple[str, str]]  # These are by the parts' names; see `Part.digests`.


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


class Journal:
    """`is_exempt` says whether a name and its value need no saving."""

    def __init__(self, state: State, is_exempt: Callable[[str, Any], bool]) -> None:
        self.state = state
        self.step: int | None = None  # This is None while the state is half saved or half loaded.
        self.refusal = ""  # This says why no rank can be given the state, if that is so.
        self.copied: set[str] = set()  # These parts change before a step's last collective.
        self.uses_gpu = False
        self._is_exempt = is_exempt
        self._values: dict[str, Any] = {}
        self._parts: dict[str, Part] = {}
        self._optimizers: list[models.Optimizer] = []
        self.named = {
            name: models.unwrapped(value)
            for name, value in vars(state).items()
            if models.is_loaded_in_place(value)
        }
        for name, value in self.named.items():
            if hasattr(value, "state_dict") and not _can_load(value):
                raise TypeError(f"{name} has state_dict(), but no load_state_dict() to go with it")
            part = self._parts[name] = models.make_part(value, self.named)
            if isinstance(part, models.Optimizer):
                self._optimizers.append(part)

    def survey(self) -> None:
        """Look at the structure of each part again. The script may have changed it in `train`."""
        for name, value in vars(self.state).items():
            if self.part(name, value).is_sharded():
                self.refusal = self.refusal or f"state.{name} is sharded"

    def commit(self, step: int) -> None:
        self.step = None
        if self.refusal:  # The `state_dict` of a sharded model may even be a collective call.
            return
        self._values = vars(self.state).copy()
        self.uses_gpu = False
        for name, value in self._values.items():
            if type(value) in ATOMS or self._is_exempt(name, value):
                if name not in self.named:
                    self._parts.pop(name, None)
                continue
            part = self.part(name, value)
            if self.refusal:
                return
            try:
                part.save(name in self.copied)
            except Exception as error:
                if interrupts.is_interrupt(error) or not _is_pickling_error(error):
                    raise
                raise TypeError(f"state.{name} cannot be copied to another rank: {error}") from None
            self.uses_gpu = self.uses_gpu or part.is_on_gpu()
        self.step = step

    def is_accumulating(self) -> bool:
        """Say whether gradients are adding up for an update that has yet to come.

        Each rank has gradients of its own then, so the update's first step must stay the commit.
        """
        for optimizer in self._optimizers:
            if optimizer.has_been_updated():
                return False
        return any(each.has_gradients() for each in self._optimizers) and not self.find_spoilt()

    def find_spoilt(self) -> list[str]:
        """Name the parts that have changed since the commit, and of which there is no copy."""
        return [name for name, part in self._saved_parts() if part.is_spoilt()]

    def roll_back(self) -> None:
        """Go back to the last commit. If that is not wholly possible, `step` becomes None."""
        step, self.step = self.step, None
        if step is None:
            return
        is_whole = not self.find_spoilt()
        values = vars(self.state)
        values.clear()
        values.update(self._values)
        for name, part in self._saved_parts():
            part.restore()
            values[name] = part.value
        self.state._step = step
        if is_whole:
            self.commit(step)

    def stop_observing(self) -> None:
        """Let collective calls run at full speed again."""
        observation.observer = None
        for part in self._parts.values():
            if isinstance(part, models.TorchModule):
                part.stop_reporting()

    def parts(self) -> dict[str, Part]:
        """Return a part for each of the state's present values."""
        values = vars(self.state).items()
        return {
            name: self.part(name, each) for name, each in values if not self._is_exempt(name, each)
        }

    def digests(self) -> Digests:
        return {name: part.digests() for name, part in self.parts().items()}

    def part(self, name: str, value: Any) -> Part:
        part = self._parts.get(name)
        if part is not None and (part.value is value or part.value is models.unwrapped(value)):
            return part
        if name in self.named or models.is_loaded_in_place(value):
            self.refusal = self.refusal or (
                f"state.{name} was set inside the function, so a new rank has no object to load "
                "it into; make it before oarlock.recover"
            )
            return Part(None, self.named)
        part = models.make_part(value, self.named)
        if type(value) not in ATOMS and not self._is_exempt(name, value):
            self._parts[name] = part
        return part

    def _saved_parts(self) -> Iterator[tuple[str, Part]]:
        for name, value in self._values.items():
            if type(value) not in ATOMS and not self._is_exempt(name, value):
                yield name, self._parts[name]


def _can_load(value: Any) -> bool:
    return hasattr(value, "load_state_dict") or hasattr(value, "set_state_dict")


def _is_pickling_error(error: Exception) -> bool:
    return isinstance(error, TypeError) or type(error).__name__ == "PicklingError"
