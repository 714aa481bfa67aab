"""Turns a call that does not finish into an error that says why. Any backend can use it."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from oarlock.errors import Error
from oarlock.kernels.calls import Call
from oarlock.rendezvous.store import messages
from oarlock.rendezvous.store.client import RendezvousClient
from oarlock.rendezvous.store.messages import RankExit
from oarlock.rendezvous.store.ranges import Ranges, from_ranges, to_ranges
from oarlock.rendezvous.store.wait import Wait


class PeerMonitor:
    """A process's news of departures. It serves all of its groups and threads."""

    def __init__(self, store: RendezvousClient, pids: Mapping[int, int], lag: float) -> None:
        self.store = store
        self.lag = lag  # how long a rank's last bytes may trail the news that it has left
        self.lock = threading.RLock()
        self.generation = store.generation
        self.exits = store.exits()
        self.line = self.exits.socket
        self._pids = pids
        self._departed: dict[tuple[int, str], tuple[RankExit, float]] = {}

    def give_up(self, scope: str, how: str) -> None:
        with self.lock, contextlib.suppress(Error):  # then the job is over anyway
            self.line.ask(messages.GiveUp(self.generation, scope, how, os.getpid()))

    def departed(self, ranks: Sequence[int], scope: str, by: float = math.inf) -> list[RankExit]:
        """Those that have left the job, or this scope, and whose last bytes had come by then."""
        found = (self._departed.get((r, "")) or self._departed.get((r, scope)) for r in ranks)
        return [left for left, heard in filter(None, found) if heard + self._lag_of(left) <= by]

    def _lag_of(self, left: RankExit) -> float:
        """After a failure the job is stopping, and a prompt error matters more."""
        return self.lag / 20 if left.failed else self.lag

    def gave_up(self, rank: int, scope: str) -> bool:
        return (rank, scope) in self._departed

    def listen(self) -> None:
        for left in self.exits.poll():
            if left.pid in (None, self._pids.get(left.rank)):
                self._departed.setdefault((left.rank, left.scope), (left, time.monotonic()))


class CallMonitor:
    """One call's wait for other ranks, which are numbered as in the job.

    With a `step`, the call may be waiting for a rank that only passes on what another is yet to
    send. Waiters then tell the rendezvous how far they have come, to find the absent ones.
    """

    def __init__(
        self, watch: PeerMonitor, call: Call, scope: str, members: Sequence[int] = (), step: int = 0
    ) -> None:
        self._watch = watch
        self._call = call
        self._scope = scope
        self._members = members
        self._step = step
        self._wait: Wait | None = None
        self.problem = ""  # what a timeout says, if not that the awaited ranks did not arrive

    @property
    def title(self) -> str:
        return f"{self._call} at {self._call.place}"

    def tick(self, awaited: Callable[[], Sequence[int]], quiet_since: float = math.inf) -> None:
        """Call this often while waiting. No byte has come from those ranks since that time."""
        watch = self._watch
        with watch.lock:
            if not self._wait and self._step:
                watch.line.notify(messages.Reached(watch.generation, self._scope, self._step))
            wait = self._start()
            watch.listen()  # first, because a rank may arrive and then leave
            ranks = awaited()
            gone = watch.departed(ranks, self._scope, quiet_since)
            # A failure stops the job, so the news cannot wait to be passed on from rank to rank.
            members = watch.departed(self._members if self._step else (), "", quiet_since)
            doomed = gone or any(left.failed for left in members)
            if not ranks or (wait.until_check() and not doomed):
                return
            absent = self._absent(ranks)
            # One that only gave up may have done so because of another, which is the one to name.
            causes = watch.departed(absent, self._scope) or [
                left for left in gone if not left.scope
            ]
            if doomed and causes:
                raise wait.lost(causes)
            if not wait.until_check():
                wait.check(absent, self.problem)

    def lose(self, rank: int, how: str) -> NoReturn:
        with self._watch.lock:
            raise self._start().lost([RankExit(rank, None, how)])

    def report_mismatch(self, at_fault: Sequence[int]) -> None:
        with self._watch.lock:
            self._start().report("mismatch", at_fault)

    def over(self) -> None:
        wait, self._wait = self._wait, None
        if wait:
            with self._watch.lock:
                wait.done()

    def _start(self) -> Wait:
        if not self._wait:
            self._wait = Wait(self._watch.line, self.title, self._watch.store.timeout)
        return self._wait

    def _absent(self, awaited: Sequence[int]) -> list[int]:
        if not self._step:
            return list(awaited)
        watch = self._watch
        members = to_ranges(self._members)
        question = messages.FindBehind(watch.generation, self._scope, self._step, members)
        behind = from_ranges(watch.line.ask(question, Ranges) or [])
        return [rank for rank in behind if rank in awaited] or behind or list(awaited)
