"""How the ranks of `recover` compare their states, and copy one to the ranks that lack it."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oarlock.env.rank_id import name_ranks
from oarlock.kernels.group import Group
from oarlock.recovery import arrays, packing
from oarlock.recovery.arrays import Layout
from oarlock.recovery.journal import Digests, Journal
from oarlock.recovery.packing import Packed


@dataclass
class History:
    """What the ranks have learnt since the job's start. A new rank gets it with the state."""

    commits: int = 0
    origins: dict[int, dict[str, int]] = field(default_factory=dict)  # by rank; see generators.py
    own_generators: set[str] = field(default_factory=set)  # These are seeded at each step.
    began_unequal: set[str] = field(default_factory=set)  # A broadcast may yet make these equal.
    has_compared: bool = False  # The states were compared after a step.
    unequal: set[str] = field(default_factory=set)  # No rank may be given another's of these.
    drifted: set[str] = field(default_factory=set)  # These are small values that began equal.

    def compare(self, everyones: list[Digests]) -> None:
        """Take note of the parts that differ among ranks that have finished the same step."""
        if len(everyones) < 2:
            return
        self.has_compared = True
        loose = find_unequal(everyones, 1)
        self.unequal |= find_unequal(everyones, 0) | (loose & self.began_unequal)
        self.drifted |= loose

    def refusal(self) -> str:
        names = self.unequal
        if not self.has_compared:
            names = self.began_unequal
        if not names:
            return ""
        return f"state.{min(names)} differs between the ranks, so it counts as sharded"


def find_unequal(everyones: Iterable[Digests], which: int) -> set[str]:
    """Name the parts whose first, or second, digest is not the same on all ranks that have them."""
    seen: dict[str, set[str]] = {}
    for digests in everyones:
        for name, pair in digests.items():
            seen.setdefault(name, set()).add(pair[which])
    return {name for name, found in seen.items() if len(found) > 1}


class Arrival(NamedTuple):
    """What each rank tells all others before the function is called."""

    step: int | None  # This is that of the state which it can give. A new rank has none.
    digests: Digests
    origins: dict[str, int]  # These are what its own generators would give.
    uses_gpu: bool


def choose_step(arrivals: Iterable[Arrival]) -> int | None:
    """Return the step from which the job goes on, or None if all ranks are new."""
    holders = [each for each in arrivals if each.step is not None]
    steps = [each.step for each in holders if each.step is not None]
    if any(each.uses_gpu for each in holders):
        # A rank that aborts NCCL may pass rubbish to a peer, whose call then ends as if all were
        # well. The rank that has aborted never commits that step.
        return min(steps)
    return max(steps, default=None)


class _Parcel(NamedTuple):
    """One part, without the contents of its arrays."""

    skeleton: bytes
    layouts: list[Layout]
    ids: list[int]  # An array that is in several parts has the same id in each.


def give(group: Group, journal: Journal, drifted: set[str]) -> None:
    """Send the state from the group's first rank. Its arrays go straight from where they are."""
    packed = {
        name: packing.pack(part.contents(), journal.named) for name, part in journal.parts().items()
    }
    parcels = {
        name: _Parcel(
            each.skeleton, list(map(arrays.layout_of, each.arrays)), [*map(id, each.arrays)]
        )
        for name, each in packed.items()
    }
    group.broadcast_object(parcels)
    for x in {id(x): x for each in packed.values() for x in each.arrays}.values():
        group.broadcast(arrays.bytes_of(x))
    if names := sorted(drifted & packed.keys()):
        print(
            f"oarlock: warning: {', '.join(f'state.{name}' for name in names)} differed between "
            f"the ranks, and {name_ranks(group.ranks[1:])} got the values of rank {group.ranks[0]}",
            file=sys.stderr,
        )


def take(group: Group, journal: Journal) -> None:
    """Receive what `give` sends. Where this rank has arrays that fit, they are overwritten."""
    parcels: dict[str, _Parcel] = group.broadcast_object({})
    journal.step = None  # From here on the state is half loaded, until the caller commits.
    values = vars(journal.state)
    for name in journal.parts().keys() - parcels.keys():
        del values[name]
    targets: dict[int, Any] = {}
    for name, parcel in parcels.items():
        part = journal.part(name, journal.named.get(name, values.get(name)))
        own = packing.pack(part.contents(), journal.named).arrays
        for x in own:
            arrays.clear_gradient(x)
        _receive(group, parcel, own, targets)
        received = Packed(parcel.skeleton, [targets[each] for each in parcel.ids])
        part.load(packing.unpack(received, journal.named))
        values[name] = part.value


def _receive(group: Group, parcel: _Parcel, own: list[Any], targets: dict[int, Any]) -> None:
    """Receive those of a parcel's arrays that are not yet in `targets`, and add them to it."""
    used = set(map(id, targets.values()))
    candidates: Mapping[int, Any] = dict(enumerate(own))
    for index, (layout, key) in enumerate(zip(parcel.layouts, parcel.ids, strict=True)):
        if key in targets:
            continue
        x = candidates.get(index)
        if x is None or id(x) in used or arrays.layout_of(x) != layout or not arrays.is_writable(x):
            x = arrays.allocate(layout)
        arrays.fill(x, group.broadcast(arrays.bytes_of(x)))
        targets[key] = x
