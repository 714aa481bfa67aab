"""Collects the Python stacks of ranks on any of the job's hosts."""

from collections.abc import Callable

from oarlock.launcher.base.loop import Loop
from oarlock.launcher.cluster.peers import Peers
from oarlock.launcher.failure import stacks
from oarlock.launcher.failure.stacks import Dumps
from oarlock.launcher.jobs.control import OTHER_HOSTS_WITHIN
from oarlock.launcher.ranks.local import LocalRanks
from oarlock.launcher.requests import GetDumps, StopRequest


class StackCollector:
    def __init__(self, loop: Loop, stop: StopRequest, ranks: LocalRanks, peers: Peers) -> None:
        self._loop = loop
        self._stop = stop
        self._ranks = ranks
        self._peers = peers

    def collect(self, ranks: list[int] | None, done: Callable[[str], None]) -> None:
        """Call `done` with the merged stacks of these ranks; by default, of all that still run."""

        def merge(parts: list[Dumps]) -> None:
            done(stacks.merge({rank: dump for part in parts for rank, dump in part.items()}))

        if ranks is not None and all(number in self._ranks for number in ranks):
            self._ranks.collect_dumps(ranks, lambda own: merge([own]))
        else:
            self._peers.ask_all(GetDumps(ranks), Dumps, merge, within=OTHER_HOSTS_WITHIN)

    def wait_for(self, ranks: list[int]) -> str:
        """Return the merged stacks of these ranks, or nothing if the job is killed meanwhile."""
        found: list[str] = []
        self.collect(ranks, found.append)
        self._loop.run_until(lambda: found or self._stop.kill)
        return "".join(found)
