"""How the ranks of `recover` choose a state, and copy it to those that lack it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oarlock.kernels.group import Group
from oarlock.recovery import arrays, packing, parts
from oarlock.recovery.arrays import Layout
from oarlock.recovery.comparison import Differences
from oarlock.recovery.journal import Journal
from oarlock.recovery.packing import Packed
from oarlock.recovery.parts.base import Digests


@dataclass
class History:
    """What the ranks have learnt since the job's start. A new rank gets it with the state."""

    size: int = 0  # This is the job's size when the ranks last met.
    commits: int = 0  # These are since the job has had that size.
    copies_all: bool = False  # See `journal.py`.
    differences: Differences = field(default_factory=Differences)
    origins: dict[int, dict[str, int]] = field(default_factory=dict)  # See `generators.py`.
    owed: dict[str, int] = field(default_factory=dict)  # See `schedulers.py`.
    own_generators: set[str] = field(default_factory=set)  # These keywords differ by rank.


class Arrival(NamedTuple):
    """What each rank tells all others before the function is called."""

    step: int | None  # This is that of the state which it can give. A new rank has none.
    digests: Digests
    origins: dict[str, int]  # These are what its own generators would give.
    uses_gpu: bool


def choose_step(arrivals: Iterable[Arrival]) -> int | None:
    """Return the step from which the job goes on, or None if no rank has a state to give."""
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
    ids: list[int]  # An array that is in several places has the same id in each.
    is_original: bool  # The value is still the object that was passed to `recover`.


def give(group: Group, journal: Journal) -> None:
    """Send the state from the group's first rank. Its arrays go straight from where they are."""
    parcels = {}
    by_id: dict[int, Any] = {}
    for name, part in journal.parts().items():
        is_original = name in journal.named or part.value is journal.originals.get(name)
        contents = part.contents() if is_original else part.value
        skeleton, found = packing.pack(contents, journal.named)
        layouts = [arrays.layout_of(x) for x in found]
        parcels[name] = _Parcel(skeleton, layouts, [id(x) for x in found], is_original)
        by_id.update((id(x), x) for x in found)
    group.broadcast_object(parcels)
    for _, parcel in _originals_first(parcels):
        for key in parcel.ids:
            if key in by_id:
                group.broadcast(arrays.bytes_of(by_id.pop(key)))


def take(group: Group, journal: Journal) -> None:
    """Receive what `give` sends.

    The script may have variables for the objects that it has passed. Those that it changes in place
    are therefore overwritten, and those that it has replaced in the state are left alone.
    """
    parcels: dict[str, _Parcel] = group.broadcast_object({})
    journal.step = None  # From here on the state is half loaded, until the caller commits.
    values = vars(journal.state)
    for name in journal.parts().keys() - parcels.keys():
        del values[name]
    received: dict[int, Any] = {}
    for name, parcel in _originals_first(parcels):
        original = journal.originals.get(name) if parcel.is_original else None
        part = journal.named_parts.get(name) or parts.make_plain(original, journal.named)
        _receive(group, parcel, packing.pack(part.contents(), journal.named).arrays, received)
        packed = Packed(parcel.skeleton, [received[each] for each in parcel.ids])
        part.load(packing.unpack(packed, journal.named))
        values[name] = part.value


def _originals_first(parcels: dict[str, _Parcel]) -> list[tuple[str, _Parcel]]:
    """After `state.best = state.weights`, both must lead to the script's own array."""
    return sorted(parcels.items(), key=lambda item: not item[1].is_original)


def _receive(group: Group, parcel: _Parcel, own: list[Any], received: dict[int, Any]) -> None:
    """Add a parcel's arrays to `received`. Each goes into its counterpart in `own` if that fits."""
    used = {id(x) for x in received.values()}
    for index, (layout, key) in enumerate(zip(parcel.layouts, parcel.ids, strict=True)):
        if key in received:
            continue
        if index < len(own) and id(own[index]) not in used and arrays.fits(own[index], layout):
            x = own[index]
            arrays.clear_gradient(x)
        else:
            x = arrays.allocate(layout)
        arrays.fill(x, group.broadcast(arrays.bytes_of(x)))
        received[key] = x
        used.add(id(x))
