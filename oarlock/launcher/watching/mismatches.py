"""Finds the calls on which ranks disagree, and the ranks that have gone astray."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from oarlock.env.rank_id import name_ranks
from oarlock.launcher.failure.mismatch import Mismatch
from oarlock.launcher.watching.kinds import Essence, Kind, essences
from oarlock.launcher.watching.table import Call, speaks_for_itself

_MOST_REMEMBERED = 10_000
_MOST_LINES = 8

Places = Mapping[tuple[int, str, int], str]  # These are lines, by rank, group and number.


class Disagreement(NamedTuple):
    call: Call
    sides: list[list[int]]  # Each side's ranks agree with each other. The largest comes first.
    astray: list[int]  # This is empty if nothing tells which side is right.

    @property
    def pattern(self) -> frozenset[tuple[str, str]]:
        """This is the same for a mistake that repeats in each step, even with other sizes."""
        kinds = [arrival.kind for arrival in self.call.arrivals.values()]
        return frozenset((kind.operation, kind.dtype) for kind in kinds)

    @property
    def is_out_of_step(self) -> bool:
        """If the operations differ, so will most of the group's later calls."""
        return len({operation for operation, _ in self.pattern}) > 1


class MismatchFinder:
    """Must be given each group's calls in order."""

    def __init__(self) -> None:
        # Where two sides are equally large, the one that has left the job's routine is astray.
        self._previous: dict[str, Kind] = {}
        self._usual_next: dict[tuple[str, Kind], Kind] = {}

    def check(self, call: Call, is_settled: bool) -> Disagreement | None:
        kinds = {arrival.kind for arrival in call.arrivals.values()}
        if len(kinds) > 1 and not speaks_for_itself(call.group):
            essence_of = essences(kinds)
            if len(set(essence_of.values())) > 1:
                return self._take_sides(call, essence_of)
        if is_settled:
            self._remember(call.group, kinds.pop())
        return None

    def _remember(self, group: str, kind: Kind) -> None:
        if len(self._usual_next) > _MOST_REMEMBERED:
            self._usual_next.clear()
        if group in self._previous:
            self._usual_next[group, self._previous[group]] = kind
        self._previous[group] = kind

    def _take_sides(self, call: Call, essence_of: dict[Kind, Essence]) -> Disagreement:
        by_essence: defaultdict[Essence, list[int]] = defaultdict(list)
        for rank, arrival in sorted(call.arrivals.items()):
            by_essence[essence_of[arrival.kind]].append(rank)
        usual = None
        if call.group in self._previous:
            usual = self._usual_next.get((call.group, self._previous[call.group]))

        def weight(ranks: list[int]) -> tuple[int, bool]:
            return len(ranks), any(call.arrivals[rank].kind == usual for rank in ranks)

        sides = sorted(by_essence.values(), key=weight, reverse=True)
        astray = []
        if weight(sides[0]) > weight(sides[1]):
            astray = sorted(rank for side in sides[1:] for rank in side)
        return Disagreement(call, sides, astray)


def describe(found: Disagreement, places: Places) -> Mismatch:
    call = found.call
    summary = f"{name_ranks(call.arrivals)} made different collective calls"
    if found.astray:
        summary = f"{name_ranks(found.astray)} made a different collective call than the others"
    ranks_by_text: defaultdict[str, list[int]] = defaultdict(list)
    for side in reversed(found.sides):
        for rank in side:
            text = str(call.arrivals[rank].kind)
            if place := places.get((rank, call.group, call.number)):
                text += f" at {place}"
            ranks_by_text[text].append(rank)
    lines = [f"  {name_ranks(ranks)}: {text}" for text, ranks in ranks_by_text.items()]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 1 : -1] = ["  ..."]
    return Mismatch(summary, "\n".join(lines), found.astray, list(call.members))
