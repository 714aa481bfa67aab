"""The other hosts of one attempt, as an agent knows them. On one host there are none.

The first agent that is left leads: it gets all evidence, says when to stop, and gives the verdict.
"""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from oarlock.env.plan import RankPlan, numbering, plan
from oarlock.env.ports import Ports
from oarlock.env.spec import Member, Spec
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.failure.blame import Evidence
from oarlock.launcher.failure.outcome import Decision, Failure
from oarlock.rendezvous.protocol import ALL, LEADER

_ANSWER_WITHIN = 3.0

# By name: given a question's arguments and a function to answer with, or just some news.
Handlers = Mapping[str, Callable[..., None]]


class Round(NamedTuple):
    """Who takes part in an attempt."""

    number: int
    restarts: int  # of the job's budget, so far
    spec: Spec
    members: Sequence[Member]  # a front is the first, and has no ranks
    ports: Ports
    position: int = 0  # this agent's

    def plan(self, attempt: int) -> list[RankPlan]:
        """This host's ranks."""
        hosts = [member for member in self.members if member.size]
        node = self.position - (len(self.members) - len(hosts))
        return plan(self.spec, hosts, self.ports, attempt, node) if node >= 0 else []


class Loss(NamedTuple):
    host: str
    how: str  # completes "host NAME ..."
    ranks: Sequence[int]
    at: float


class Peers:
    def __init__(
        self,
        round: Round,
        loop: Loop,
        handlers: Handlers,
        to_hub: Callable[..., None] | None = None,
    ) -> None:
        self.round = round
        self.to_hub = to_hub
        self.numbers = numbering(round.members)
        self.on_reply: Callable[..., None] = lambda *_: None  # from the hub to a rank
        self.losses: list[Loss] = []
        self.cut_off = False  # from the hub
        self.halted = False  # by the leader, after a failure
        self.regroup = ""  # why the hosts are about to change
        self.leaving = 0  # the signal that another host is leaving on
        self.withdraw: Callable[[str], None] | None = None  # if the job can go on without this host
        self.verdict: Decision | None = None
        # Only the leader hears of these.
        self.failures: list[Failure] = []  # that are no rank's
        self.has_failure = False
        self.first_finish: float | None = None
        self._evidence: dict[int, Evidence] = {}
        self._loop = loop
        self._handlers = handlers
        self._others = set(range(len(round.members))) - {round.position}
        self._at_work = set(self._others)
        self.leads = round.position == 0
        self._testimony: tuple[Sequence[Evidence], Failure | None] | None = None
        self._questions = itertools.count()
        self._open: dict[int, tuple[set[int], list[Any], Callable[[list[Any]], None]]] = {}

    @property
    def have_ended(self) -> bool:
        return not self._at_work

    def evidence(self) -> list[Evidence]:
        """Of the other hosts' ranks. Most have nothing to say until they end."""
        return [
            self._evidence.get(number) or Evidence(number, host=member.name)
            for position, member in enumerate(self.round.members)
            if position != self.round.position
            for number in self.numbers[position]
        ]

    def note(self, evidence: Evidence) -> None:
        if not self.leads:
            self.tell(LEADER, "evidence", evidence.to_plain())

    def send_results(self, ranks: Sequence[Evidence], failure: Failure | None) -> None:
        """This host's ranks are gone."""
        self._testimony = ranks, failure
        if not self.leads:
            for evidence in ranks:
                self.note(evidence)
            self.tell(LEADER, "ended", failure and vars(failure))
            if self.to_hub and not failure and all(each.left_cleanly for each in ranks):
                self.to_hub("finished")

    def publish(self, verdict: Decision) -> None:
        self.verdict = verdict
        if self.to_hub and self.leads:
            code = verdict.failure.exit_code if verdict.failure else 0
            self.to_hub(
                "verdict", verdict.to_plain(), verdict.restarts, None if verdict.again else code
            )

    def tell(self, whom: int, *message: Any) -> None:
        if self.to_hub and self._others:
            self.to_hub("tell", whom, *message)

    def gather(self, done: Callable[[list[Any]], None], *question: Any) -> None:
        """`done` gets the answers of those other agents that give one in time."""
        id = next(self._questions)
        self._open[id] = set(self._others), [], done
        if self._others and not self.verdict:
            self.tell(ALL, "question", id, *question)
            self._loop.after(_ANSWER_WITHIN, lambda: self._settle(id))
        else:
            self._settle(id)

    def hear(self, sender: int, word: str, *fields: Any) -> None:
        getattr(self, f"_on_{word}")(sender, *fields)

    def lose(self, position: int, how: str, finished: bool) -> None:
        name, leader = self.round.members[position].name, min(self._others, default=0)
        if not finished:
            self.losses.append(Loss(name, how, self.numbers[position], time.monotonic()))
        self._forget({position})
        if position == leader and self._testimony:  # the next one has heard nothing yet
            self.send_results(*self._testimony)

    def lose_hub(self, loss: Loss) -> None:
        self.losses += [] if self.cut_off else [loss]
        self.cut_off = True
        self._forget(set(self._others))

    def grow(self, newcomers: str, finishing: bool) -> None:
        if not (finishing or self.first_finish or self.regroup):
            self.regroup = f"{newcomers} joining"
            self.tell(ALL, "regroup", self.regroup)

    def _forget(self, positions: set[int]) -> None:
        self._others -= positions
        self._at_work -= positions
        self.leads = self.round.position < min(self._others, default=len(self.numbers))
        for id, (awaited, _, _) in list(self._open.items()):
            if not awaited & self._others:
                self._settle(id)

    def _settle(self, id: int) -> None:
        if question := self._open.pop(id, None):
            question[2](question[1])

    def _on_evidence(self, sender: int, fields: dict[str, Any]) -> None:
        evidence = Evidence.from_plain(fields)
        if (known := self._evidence.get(evidence.rank)) and evidence.trouble_at:
            evidence.trouble_at = min(evidence.trouble_at, known.trouble_at or evidence.trouble_at)
        self._evidence[evidence.rank] = evidence
        self.has_failure |= evidence.failed
        if evidence.left_cleanly and not self.first_finish:
            self.first_finish = time.monotonic()

    def _on_ended(self, sender: int, failure: dict[str, Any] | None) -> None:
        self._at_work.discard(sender)
        self.failures += [Failure(**failure)] if failure else []

    def _on_halt(self, sender: int) -> None:
        self.halted = True

    def _on_regroup(self, sender: int, reason: str) -> None:
        self.regroup = reason

    def _on_news(self, sender: int, kind: str, *fields: Any) -> None:
        self._handlers[kind](*fields)

    def _on_question(self, sender: int, id: int, kind: str, *fields: Any) -> None:
        self._handlers[kind](lambda answer: self.tell(sender, "answer", id, answer), *fields)

    def _on_answer(self, sender: int, id: int, answer: Any) -> None:
        if id in self._open:
            awaited, answers, _ = self._open[id]
            awaited.discard(sender)
            answers.append(answer)
            if not awaited or self._others.isdisjoint(awaited):
                self._settle(id)
