"""What an agent knows of all the hosts of one attempt, in the simplest case: it is the only one.

The peers here are agents, not ranks. One agent of each attempt is its leader. The leader gets the
evidence about every rank, keeps the job's timeouts, and decides what happens next. RemotePeers, in
remote_peers.py, adds other hosts.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from oarlock.env.plan import numbering
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.failure.evidence import Evidence
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.failure.policy import Decision, HostLoss
from oarlock.launcher.requests import Request, RequestRouter
from oarlock.launcher.round import Round


class Peers:
    def __init__(self, round: Round, loop: Loop, requests: RequestRouter) -> None:
        self.round = round
        self.is_leader = round.position == 0
        self.is_shutting_down = False  # This host has begun to stop its ranks.
        self.final_decision: Decision | None = None

        # The leader knows these for all hosts, and any other agent for its own.
        self.rank_failed = False
        self.first_finish: float | None = None  # This is when the first rank succeeded.
        self.job_failure: Failure | None = None  # No rank is at fault for this.
        self.cut: Failure | None = None  # A link is cut now, and may yet come back.

        # Only other hosts, or the hub, can bring these about.
        self.leaders_decision: Decision | None = None  # It comes with the order to halt.
        self.losses: list[HostLoss] = []
        self.cut_off = False  # The connection to the hub has ended.
        self.regroup = ""  # This says why the job's hosts are about to change.
        self.leaving_signal = 0  # Another host is leaving on this signal.

        self._loop = loop
        self._requests = requests
        self._numbers = numbering(round.hosts)  # These are each host's ranks, by its position.
        self._remote_evidence: dict[int, Evidence] = {}
        self._blank_evidence: dict[int, Evidence] = {}  # This has all ranks, in order.

    @property
    def own_ranks(self) -> list[int]:
        return self._numbers[self.round.position]

    @property
    def other_count(self) -> int:
        """The number of other agents that are still in the round."""
        return 0

    @property
    def others_have_ended(self) -> bool:
        """True once no other host has a rank left."""
        return True

    def evidence(self, own: Iterable[Evidence]) -> list[Evidence]:
        """Return evidence for every rank of the job, in order. It is blank where none is known."""
        # The leader asks after every message while it looks for a culprit, so this must be cheap.
        if not self._blank_evidence:
            everyone = []
            for host, numbers in zip(self.round.hosts, self._numbers, strict=True):
                everyone += [(number, host.name) for number in numbers]
            self._blank_evidence = {rank: Evidence(rank, host) for rank, host in sorted(everyone)}
        own_by_rank = {evidence.rank: evidence for evidence in own}
        return list((self._blank_evidence | self._remote_evidence | own_by_rank).values())

    def note(self, evidence: Evidence) -> None:
        """Take new evidence about one of this host's ranks."""
        if evidence.failed:
            self.rank_failed = True
        if evidence.left_cleanly and self.first_finish is None:
            self.first_finish = self._loop.clock.now()

    def begin_shutdown(self, decision: Decision) -> None:
        """Note that this host is about to stop its ranks. After a failure, all hosts must."""
        self.is_shutting_down = True

    def send_results(self, ranks: Sequence[Evidence], failure: Failure | None) -> None:
        """Tell the leader, if that is another agent, how this host's ranks have ended."""

    def end_attempt(self, decision: Decision) -> None:
        """Make a decision the final one, for all hosts if this agent is their leader."""
        self.final_decision = decision

    def gather(
        self,
        request: Request,
        expected: Any,
        done: Callable[[list[Any]], None],
        on_each: Callable[[Any], None] | None = None,
        within: float | None = None,
    ) -> None:
        """Ask the other agents. `done` gets the replies that come in time, of the expected type.

        `on_each` gets each of them as it arrives. With `within`, they have so many seconds.
        """
        done([])

    def ask_all(
        self,
        request: Request,
        expected: Any,
        done: Callable[[list[Any]], None],
        on_each: Callable[[Any], None] | None = None,
        within: float | None = None,
    ) -> None:
        """Do as `gather`, and ask this agent too. `done` gets the replies that are not None.

        `on_each` and `within` apply only to the other agents.
        """
        parts: list[list[Any]] = []

        def add(part: list[Any]) -> None:
            parts.append(part)
            if len(parts) == 2:
                done([reply for part in parts for reply in part if reply is not None])

        self.gather(request, expected, add, on_each, within)
        self._requests.submit(request, lambda reply: add([reply]))

    def tell_all(self, request: Request) -> None:
        """Send a request to every agent, this one included."""
        self.ask_all(request, None, lambda replies: None)

    def tell_host(self, position: int, request: Request) -> None:
        """Send a request to another host's agent."""

    def tell_leader(self, request: Request) -> None:
        """Send a request to the leader, which may be this agent."""
        self._requests.submit(request)
