"""Warns of ranks that keep others waiting in a collective, and shows what they are doing."""

from collections.abc import Callable

from oarlock.env.rank_id import name_rank, name_ranks
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.events import EventStream
from oarlock.launcher.requests import WarnOfStragglers
from oarlock.text import duration

CollectStacks = Callable[[list[int], Callable[[str], None]], None]


class StragglerWarnings:
    """Each straggler is named once for each call that it holds up, however many ranks wait."""

    def __init__(self, loop: Loop, events: EventStream, collect_stacks: CollectStacks) -> None:
        self._loop = loop
        self._events = events
        self._collect_stacks = collect_stacks
        self._named_at: dict[int, float] = {}

    def warn(self, request: WarnOfStragglers) -> None:
        now = self._loop.clock.now()
        wait_began = now - request.waited
        new = []
        for rank in request.stragglers:
            if rank not in self._named_at or self._named_at[rank] < wait_began:
                self._named_at[rank] = now
                new.append(rank)
        if not new:
            return
        heading = (
            f"warning: {name_rank(request.waiter)} has waited {duration(request.waited)} "
            f"for {name_ranks(new)} in {request.call}"
        )

        def show(stacks: str) -> None:
            self._events.say(f"{heading}\n{stacks}")

        # We may be inside the store's handler for the waiting rank, which must be answered first.
        self._loop.soon(lambda: self._collect_stacks(new, show))
