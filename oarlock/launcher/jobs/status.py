"""What an agent tells `oarlock ps` about its ranks."""

import threading
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from oarlock.launcher.base.loop import Loop
from oarlock.launcher.ranks.local import LocalRanks
from oarlock.launcher.ranks.rank import Rank

if TYPE_CHECKING:
    from oarlock.launcher.jobs.usage import Meter


class Status:
    def __init__(self, loop: Loop, host: str, is_suspended: Callable[[], bool]) -> None:
        self._is_suspended = is_suspended
        self._loop = loop
        self._host = host

    def of(self, crew: LocalRanks | None) -> list[dict[str, Any]]:
        return [self._of_rank(crew, rank) for rank in crew.ranks.values()] if crew else []

    def measured(self, crew: LocalRanks | None, done: Callable[[Any], None]) -> None:
        """For a `ps` on another host, which cannot look at these processes itself."""
        ranks = self.of(crew)

        def measure() -> None:
            self._meter.measure(ranks)
            self._loop.soon(lambda: done(ranks))

        threading.Thread(target=measure, daemon=True).start()

    @cached_property
    def _meter(self) -> "Meter":
        from oarlock.launcher.jobs.usage import Meter

        return Meter()

    def _of_rank(self, crew: LocalRanks, rank: Rank) -> dict[str, Any]:
        debugging, evidence = crew.debugging, rank.evidence
        at_prompt = any(
            probe and probe.rank == rank.number for probe in (debugging.holder, *debugging.queue)
        )
        states = {
            "failed": evidence.failed,
            "exited": not rank.running,
            "suspended": self._is_suspended(),
            "stopping": evidence.signalled,
            "debugging": at_prompt,
            "waiting": rank.waiting,
            "running": True,
        }
        latest = max(rank.stdout, rank.stderr, key=lambda stream: stream.active_at)
        return {
            "rank": rank.number,
            "host": self._host,
            "pid": rank.pid,
            "state": next(state for state, holds in states.items() if holds),
            "returncode": evidence.returncode,
            "last_line": "".join(latest.recent()[-1:]),
            "collective": rank.waiting and rank.waiting.call,
            "waiting_for": rank.waiting.ranks if rank.waiting else [],
        }
