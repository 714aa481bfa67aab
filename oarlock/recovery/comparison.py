"""Finds the parts that differ between the ranks. No rank may be given another's of those.

A loss may leave a single survivor, with nobody to compare to. So the ranks also compare their
states while all is well, ever more rarely.
"""

import contextlib
from concurrent.futures import TimeoutError as TaskTimeout
from dataclasses import dataclass, field

from oarlock.kernels.group import Group
from oarlock.recovery.parts.base import Digest, Digests

_TIME_TO_COMPARE = 1.0  # A rank waits so many seconds for the others' digests, and then goes on.


@dataclass
class Differences:
    """What the comparisons have shown so far. Each set has names of parts."""

    first: Digests = field(default_factory=dict)  # These are rank 0's, before any step.
    began_unequal: set[str] = field(default_factory=set)  # A broadcast may yet make these equal.
    has_compared: bool = False  # The states were compared after a step.
    sharded: set[str] = field(default_factory=set)
    drifted: set[str] = field(default_factory=set)  # These small values began equal.
    changed_alike: set[str] = field(default_factory=set)  # These have changed, and stayed equal.

    @classmethod
    def at_start(cls, everyones: list[Digests]) -> "Differences":
        unequal = {name for name, found in _by_name(everyones).items() if len(found) > 1}
        return cls(everyones[0], unequal)

    def compare(self, everyones: list[Digests]) -> None:
        """Take note of the digests of ranks that have finished the same step."""
        if len(everyones) < 2:
            return
        self.has_compared = True
        for name, found in _by_name(everyones).items():
            if len(found) == 1:
                if found != {self.first.get(name)}:
                    self.changed_alike.add(name)
            elif name in self.began_unequal or len({each.strict for each in found}) > 1:
                self.sharded.add(name)
            else:
                self.drifted.add(name)

    def refusal(self) -> str:
        """Say why the state must not be copied, if it must not."""
        names = self.sharded
        if not self.has_compared:
            names = self.began_unequal
        if not names:
            return ""
        return f"state.{min(names)} differs between the ranks, so it counts as sharded"

    def refusal_of_single(self, digests: Digests) -> str:
        """Say why a single survivor's state must not be copied, if there is a further reason.

        Shards often begin equal, as zeros do. So only arrays that were equal after a change count.
        """
        for name, digest in digests.items():
            has_changed = digest.strict != self.first.get(name, Digest()).strict
            if digest.has_arrays and has_changed and name not in self.changed_alike:
                return (
                    f"state.{name} may be sharded; it first changed after the ranks had last "
                    "compared it, and a single survivor has it"
                )
        return ""


def _by_name(everyones: list[Digests]) -> dict[str, set[Digest]]:
    found: dict[str, set[Digest]] = {}
    for digests in everyones:
        for name, digest in digests.items():
            found.setdefault(name, set()).add(digest)
    return found


class Comparison:
    """One exchange of digests. It goes on in the background if a rank is slow to come to it."""

    def __init__(self, group: Group, step: int, digests: Digests) -> None:
        self._step = step
        self._task = group.all_gather_object((step, digests), wait=False)
        self._task._needs_no_warning = True
        # Another rank may need a call of this one before it comes to its own commit.
        with contextlib.suppress(TaskTimeout):
            self._task.exception(_TIME_TO_COMPARE)

    def result(self) -> list[Digests]:
        """Return the digests of the ranks that were at the same step, if all have arrived."""
        if not self._task.done() or self._task.exception() is not None:
            return []
        # A rank that has finished sends None.
        sent = filter(None, self._task.result())
        return [digests for step, digests in sent if step == self._step]


def await_last(group: Group) -> None:
    """Return once all ranks have called this. Those with more steps may first compare theirs."""
    while any(group.all_gather_object(None)):
        pass
