"""Turns a collective that does not finish into an error that says why. Any backend can use it."""

from collections.abc import Callable, Mapping, Sequence

from oarlock.errors import CollectiveMismatch
from oarlock.kernels.calls import Call, caller
from oarlock.rendezvous.protocol import Departure
from oarlock.rendezvous.store import Store
from oarlock.rendezvous.wait import Wait


class Watch:
    def __init__(self, store: Store, pids: Mapping[int, int]) -> None:
        self._store = store
        self._pids = pids
        # A line of its own, because successive calls may come from different threads.
        self._line = store.connection.new_line()
        self._subscription = 0
        self._heard = 0
        self._departed: dict[int, Departure] = {}
        self._wait: Wait | None = None

    def tick(self, call: Call, absent: Callable[[], Mapping[int, bool]]) -> None:
        """Call this often while waiting. `absent` maps awaited ranks to whether they gave up."""
        wait = self._wait = self._wait or self._start(call)
        self._listen()  # first, because a rank may arrive and then leave
        missing = absent()
        lost = [self._departed[rank] for rank in missing if rank in self._departed] or [
            Departure(rank, None, "gave up on an earlier call")
            for rank, gave_up in missing.items()
            if gave_up
        ]
        if lost:
            raise wait.lost(lost)
        if missing and not wait.until_check():
            wait.check(list(missing))

    def over(self) -> None:
        wait, self._wait = self._wait, None
        if wait:
            wait.done()

    def mismatch(self, call: Call, problem: str, at_fault: Sequence[int]) -> CollectiveMismatch:
        self._start(call).report("mismatch", at_fault)
        return CollectiveMismatch(problem)

    def _start(self, call: Call) -> Wait:
        return Wait(self._line, f"{call} at {caller()}", self._store.timeout)

    def _listen(self) -> None:
        # One request stays parked, so a job's end costs the agent one message a rank, not N.
        while True:
            self._subscription = self._subscription or self._line.send("departures", self._heard)
            if not (reply := self._line.receive(self._subscription, 0)):
                return
            self._subscription = 0
            self._heard += len(reply[1])
            for left in map(Departure._make, reply[1]):
                if left.pid in (None, self._pids[left.rank]):
                    self._departed.setdefault(left.rank, left)
