"""One rank on this host: its process, and the evidence of how it fares."""

import os
import signal
from collections.abc import Sequence

from oarlock import linux
from oarlock.env.rank_id import RankId
from oarlock.launcher.base import tree
from oarlock.launcher.failure.evidence import Evidence
from oarlock.launcher.ranks.offers import OfferSocket
from oarlock.launcher.ranks.process import Process


class Rank:
    def __init__(self, process: Process, evidence: Evidence) -> None:
        self.number = evidence.rank
        self.id = RankId.from_number(evidence.rank)
        self.process = process
        self.evidence = evidence
        self.waiting_for: Sequence[int] = ()  # A collective of its own is held up by these ranks.
        self.script_failed_at = 0.0
        self.offer_socket: OfferSocket | None = None
        # A process that survives attempts has been a rank of each. These are the pairs of numbers.
        self.places: list[tuple[int, int]] = []
        self.new_variables: dict[str, str | None] = {}  # These have changed since the first.

    @property
    def has_stdin(self) -> bool:
        """Rank 0 gets the launcher's stdin, unless the job runs in a terminal's background.

        The rank is in another session, so nothing else would keep it from taking what is typed
        for the shell.
        """
        if self.number != 0:
            return False
        return not (os.isatty(0) and linux.in_background(os.getppid()))

    def send(self, signum: int, scripts: Sequence[int]) -> None:
        """Send a signal. `scripts` are the pids of the rank's Python processes, if it has any.

        Only Ctrl-C goes to the whole process group, as it would from a terminal. Other signals
        would kill the data loaders and the wrapper of a script that wants to save and go on.
        """
        own = []
        group = []
        if self.process.running:
            own = [self.process.pid]
            group = [-self.process.pid]
        if signum == signal.SIGINT:
            tree.send(group or scripts, signum)
        elif signum not in (signal.SIGTERM, signal.SIGKILL):
            tree.send(scripts or own, signum)
        elif scripts:
            tree.send({*own, *scripts}, signum)
        else:
            tree.send(group, signum)
