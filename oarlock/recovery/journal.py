"""Remembers the state as it was at the last *commit*, which is an assignment to `state.step`.

Copying a whole model at every step would cost too much. But weights usually change only after a
step's last collective call, and a loss interrupts a rank only in such a call or at a commit. So:

- Small values are copied at each commit, and put back after a loss.
- Large ones are only sampled. If one has changed when a call fails, it is *spoilt*: this rank has
  no state to give, and needs another's.
- If `observer.py` sees that the script changes large values before a call, those are copied too.
"""

import pickle
from typing import Any

from oarlock import interrupts
from oarlock.recovery import arrays, parts
from oarlock.recovery.packing import ATOMS, Sharded
from oarlock.recovery.parts.base import Digests, Part
from oarlock.recovery.parts.large import Large, Model, Optimizer
from oarlock.recovery.state import State


class Journal:
    def __init__(self, state: State) -> None:
        self.state = state
        self.step: int | None = None  # This is the last commit's, or None if there is no good one.
        self.refusal = ""  # This says why no rank can be given the state, if that is so.
        self.copies_all = False  # Large values are copied too.
        self.uses_gpu = False
        self.own_generators: dict[str, Any] = {}  # These are seeded at each step, and not saved.
        self.originals = vars(state).copy()  # The script may have variables for these.
        # Each rank has made these for itself, so only their contents can be copied.
        self.named = {
            name: parts.unwrapped(value)
            for name, value in self.originals.items()
            if parts.is_loaded_in_place(value)
        }
        self.named_parts = {name: parts.make_named(name, self.named) for name in self.named}
        self.models = [each for each in self.named_parts.values() if isinstance(each, Model)]
        self.optimizers = [
            each for each in self.named_parts.values() if isinstance(each, Optimizer)
        ]
        # These are as of the last commit.
        self._values: dict[str, Any] = {}
        self._saved: dict[str, Part] = {}
        self._checksums: dict[str, list[bytes]] = {}
        self._lacks_gradients = False

    def refuse(self, reason: str) -> None:
        """Have all ranks restart after a loss, if a reason is given. The first reason stands."""
        self.refusal = self.refusal or reason

    def survey(self) -> None:
        """Look at the structure of each model again. The script may have changed or sharded it."""
        for name, part in self.named_parts.items():
            part.survey()
            if part.is_sharded():
                self.refuse(f"state.{name} is sharded")

    def commit(self, step: int, lacks_gradients: bool = False) -> None:
        """Save the state. With `lacks_gradients`, that is not enough to go on from."""
        self.step = None
        self._lacks_gradients = lacks_gradients
        self._checksums = {}
        self._values = vars(self.state).copy()
        saved = {}
        for name, value in self._values.items():
            if type(value) not in ATOMS and self.own_generators.get(name) is not value:
                saved[name] = self.part(name, value)
        self._saved = saved
        if self.refusal:  # The `state_dict` of a sharded model may even be a collective call.
            return
        self.uses_gpu = False
        for name, part in self._saved.items():
            try:
                part.save(self.copies_all)
            except Sharded:
                self.refuse(f"state.{name} is sharded")
                return
            except (TypeError, pickle.PicklingError) as error:
                if interrupts.is_interrupt(error):
                    raise
                raise TypeError(f"state.{name} cannot be copied to another rank: {error}") from None
            self.uses_gpu = self.uses_gpu or part.is_on_gpu()
        self.step = step

    def check_every_element(self) -> None:
        """Until the next commit, notice a change to a few elements too, which a sample may miss."""
        if self.step is None:
            return
        for name, part in self._saved.items():
            # An optimizer counts its updates, which tells as much and costs nothing.
            if not (self.optimizers and isinstance(part, Large)):
                self._checksums[name] = _checksums_of(part)

    def find_spoilt(self) -> list[str]:
        """Name the parts that have changed since the commit, and of which there is no copy."""
        spoilt = [name for name, part in self._saved.items() if part.is_spoilt()]
        for name, checksums in self._checksums.items():
            if name not in spoilt and _checksums_of(self._saved[name]) != checksums:
                spoilt.append(name)
        return spoilt

    def has_pending_gradients(self) -> bool:
        """Say whether gradients are adding up for an update that has yet to come."""
        trained = self.optimizers or self.models
        for each in trained:
            if each.has_been_updated():
                return False
        return bool(trained) and any(each.has_gradients() for each in trained)

    def roll_back(self) -> str:
        """Go back to the last commit. If that fails, `step` becomes None, and this returns why."""
        for part in self.named_parts.values():
            part.clear_gradients()
        step, self.step = self.step, None
        if step is None:
            return ""
        flaw = ""
        if spoilt := self.find_spoilt():
            flaw = (
                f"state.{spoilt[0]} had changed when a collective call failed; add to state.step "
                "right after each update"
            )
        elif self._lacks_gradients:
            flaw = "gradients were adding up for an update; put the optimizer into the state"
        values = vars(self.state)
        values.clear()
        values.update(self._values)
        for name, part in self._saved.items():
            part.restore()
            values[name] = part.value
        self.state._step = step
        if not flaw:
            self.commit(step)
        return flaw

    def digests(self) -> Digests:
        if self.refusal:
            return {}
        return {name: part.digest() for name, part in self.parts().items()}

    def parts(self) -> dict[str, Part]:
        """Return a part for each of the state's present values."""
        return {
            name: self.part(name, value)
            for name, value in vars(self.state).items()
            if name not in self.own_generators or self.own_generators[name] is not value
        }

    def part(self, name: str, value: Any) -> Part:
        part = self._saved.get(name)
        if part is not None and part.value is value:
            return part
        if name in self.named and self.named[name] is parts.unwrapped(value):
            return self.named_parts[name]
        if name in self.named or parts.is_loaded_in_place(value):
            self.refuse(
                f"state.{name} was set inside the function, so a new rank has no object to load "
                "it into; make it before oarlock.recover"
            )
            return Part(None, self.named)
        return parts.make_plain(value, self.named)


def _checksums_of(part: Part) -> list[bytes]:
    return [arrays.checksum(x) for x in part.sampled_arrays()]
