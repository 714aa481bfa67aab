"""The list of the ranks that have left, which all other ranks follow."""

from collections.abc import Iterable

from oarlock.rendezvous.store.messages import (
    Done,
    Exits,
    Outdated,
    Refused,
    Requester,
    Respond,
    WatchExits,
)

_MOST_REASONS = 16


class ExitLog:
    """The exits of the current generation. The store has one, and each relay has a copy."""

    def __init__(self, respond: Respond) -> None:
        self.generation = 0
        self.entries: list[Exits] = []
        self.outdated: Outdated | None = None  # the answer for ended generations
        self.has_failure = False
        self._respond = respond
        self._watchers: list[Requester] = []

    def add(self, entries: list[Exits]) -> None:
        self.entries += entries
        self.has_failure |= any(entry.failed for entry in entries)
        watchers, self._watchers = self._watchers, []
        self._respond(watchers, Done(entries))

    def watch(self, requester: Requester, request: WatchExits) -> None:
        if self.outdated and request.generation < self.generation:
            self._respond([requester], self.outdated)
        elif request.generation != self.generation:
            self._respond([requester], Refused(f"the job has no generation {request.generation}"))
        elif request.seen < len(self.entries):
            self._respond([requester], Done(self.entries[request.seen :]))
        else:
            self._watchers.append(requester)

    def begin_generation(self, outdated: Outdated) -> None:
        """Forget who has given up, but not who has left the job."""
        self.generation = outdated.current
        self.outdated = outdated
        self.entries = [entry for entry in self.entries if entry.table is None]
        watchers, self._watchers = self._watchers, []
        self._respond(watchers, outdated)


def merge(entries: Iterable[Exits]) -> list[Exits]:
    """Put together the ranks that have left in the same way. Only the first reasons are kept."""
    reasons: set[str] = set()
    merged: dict[tuple[int | None, str, str, bool], list[int]] = {}
    for ranks, table, how, scope, failed in entries:
        if how in reasons or len(reasons) < _MOST_REASONS:
            reasons.add(how)
        elif failed:
            how = "has failed"
        else:
            how = "has left"
        merged.setdefault((table, how, scope, failed), []).extend(ranks)
    # The first rank stays first, as it may be the others' cause. Sorted ranks compress best.
    return [Exits([first, *sorted(rest)], *key) for key, (first, *rest) in merged.items()]
