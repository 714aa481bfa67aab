"""What an agent knows of the other hosts of one attempt, and what it tells them.

The leader is the first of the round's agents that has not been lost. There are no sockets here:
messages go out through `send`, and HubClient passes in those that arrive.
"""

import itertools
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from oarlock.launcher.base.loop import Loop
from oarlock.launcher.cluster import messages
from oarlock.launcher.cluster.messages import PeerMessage
from oarlock.launcher.cluster.peers import Peers
from oarlock.launcher.events import Event, EventStream
from oarlock.launcher.failure.evidence import Evidence
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.failure.policy import Decision, HostLoss
from oarlock.launcher.requests import LongWait, Request, RequestRouter, SendMoreOutput
from oarlock.launcher.round import Round
from oarlock.rendezvous import protocol
from oarlock.rendezvous.hub import messages as hub
from oarlock.rendezvous.hub.round import batching_pause
from oarlock.text import counted

ANSWER_WITHIN = 3.0
_RANKS_PER_MESSAGE = 16  # With their tracebacks and stderr, many more might not fit into one.


class _Question(NamedTuple):
    awaited: set[int]  # These are the positions of the agents that have not answered yet.
    expected: Any
    answers: list[Any]
    done: Callable[[list[Any]], None]
    on_each: Callable[[Any], None] | None


class RemotePeers(Peers):
    def __init__(
        self,
        round: Round,
        loop: Loop,
        requests: RequestRouter,
        events: EventStream,
        send: Callable[[hub.ToHub], None],
    ) -> None:
        super().__init__(round, loop, requests)
        self._events = events
        self._send = send
        self._others = set(range(len(round.hosts))) - {round.position}  # They are not lost.
        self._at_work = set(self._others)  # They still have ranks.
        self._resend_results: Callable[[], None] | None = None
        self._last_long_wait: tuple[LongWait, float] | None = None  # It was sent at this time.
        self._question_ids = itertools.count()
        self._questions: dict[int, _Question] = {}
        self._handlers: dict[type, Callable[[int, Any], None]] = {
            messages.NewEvidence: self._on_evidence,
            messages.RanksEnded: self._on_ranks_ended,
            messages.Halt: self._on_halt,
            messages.Regroup: self._on_regroup,
            messages.Ask: self._on_ask,
            messages.Answer: self._on_answer,
            messages.Events: self._on_events,
        }

    @property
    def other_count(self) -> int:
        return len(self._others)

    @property
    def others_have_ended(self) -> bool:
        return not self._at_work

    def note(self, evidence: Evidence) -> None:
        super().note(evidence)
        # After a halt, the leader only waits for the results, which have all the evidence.
        if not self.is_leader and not self.leaders_decision:
            self.tell("leader", messages.NewEvidence([evidence], self._loop.clock.now()))

    def begin_shutdown(self, decision: Decision) -> None:
        super().begin_shutdown(decision)
        if self.is_leader and decision.failure:
            self.tell("all", messages.Halt(decision))

    def send_results(self, ranks: Sequence[Evidence], failure: Failure | None) -> None:
        self._resend_results = partial(self.send_results, ranks, failure)
        if self.is_leader:
            return
        now = self._loop.clock.now()
        unsent = list(ranks)
        while len(unsent) > _RANKS_PER_MESSAGE:
            self.tell("leader", messages.NewEvidence(unsent[:_RANKS_PER_MESSAGE], now))
            del unsent[:_RANKS_PER_MESSAGE]
        self.tell("leader", messages.RanksEnded(unsent, now, failure))
        if failure is None and all(evidence.left_cleanly for evidence in ranks):
            self._send(hub.Finished())

    def end_attempt(self, decision: Decision) -> None:
        super().end_attempt(decision)
        if not self.is_leader:  # This agent is being killed, and has decided only for itself.
            return
        exit_code = None
        if decision.action == "stop":
            exit_code = 0
            if decision.failure:
                exit_code = decision.failure.exit_code
        encoded = protocol.encode(decision, compact=True)
        self._send(hub.EndRound(encoded, decision.restarts_used, exit_code))

    def gather(
        self,
        request: Request,
        expected: Any,
        done: Callable[[list[Any]], None],
        on_each: Callable[[Any], None] | None = None,
        within: float | None = None,
    ) -> None:
        if not self._others or self.final_decision:
            done([])
            return
        id = next(self._question_ids)
        self._questions[id] = _Question(set(self._others), expected, [], done, on_each)
        self.tell("all", messages.Ask(id, request))
        self._loop.after(within or ANSWER_WITHIN, partial(self._close_question, id))

    def tell_host(self, position: int, request: Request) -> None:
        self.tell(position, messages.Ask(None, request))

    def tell_leader(self, request: Request) -> None:
        if self.is_leader:
            super().tell_leader(request)
            return
        if isinstance(request, LongWait):
            if self._was_just_reported(request):
                return
            self._last_long_wait = request, self._loop.clock.now()
        self.tell("leader", messages.Ask(None, request))

    def tell(self, to: int | Literal["leader", "all"], message: PeerMessage) -> None:
        if self._others:
            self._send(hub.Forward(to, protocol.encode(message, compact=True)))

    def on_forwarded(self, forwarded: hub.Forwarded) -> None:
        message = protocol.decode(forwarded.message, PeerMessage)
        self._handlers[type(message)](forwarded.sender, message)

    def on_round_ended(self, end: hub.EndRound) -> None:
        self.final_decision = protocol.decode(end.decision, Decision)

    def on_host_lost(self, lost: hub.HostLost) -> bool:
        """Return False if the loss was known already."""
        if lost.position not in self._others:
            return False
        was_leader = lost.position == min([self.round.position, *self._others])
        if not lost.had_finished:
            name = self.round.hosts[lost.position].name
            ranks = self._numbers[lost.position]
            self.losses.append(HostLoss(name, lost.how, ranks, self._loop.clock.now()))
        self._forget({lost.position})
        if was_leader and self._resend_results:  # The new leader has heard nothing from us yet.
            self._resend_results()
        return True

    def on_hub_lost(self, who: str, how: str) -> None:
        """Go on alone. The failure's summary will be `who` followed by `how`."""
        if not self.cut_off:
            self.cut_off = True
            self.losses.append(HostLoss(who, how, [], self._loop.clock.now()))
        self._forget(set(self._others))

    def on_hosts_waiting(self, waiting: hub.HostsWaiting) -> None:
        """Restart the ranks to take in newcomers, unless the attempt is near its end anyway."""
        if self.is_shutting_down or self.first_finish is not None or self.regroup:
            return
        if waiting.number == 1:
            self.regroup = "1 host is joining"
        else:
            self.regroup = f"{counted(waiting.number, 'host')} are joining"
        self.tell("all", messages.Regroup(self.regroup))

    def on_host_leaving(self, name: str, signal: int = 0) -> None:
        """Note that a host is leaving an elastic job: another one on a signal, or this one."""
        self.regroup = f"{name} is leaving"
        self.leaving_signal = signal or self.leaving_signal

    def _was_just_reported(self, wait: LongWait) -> bool:
        """Say whether another of this host's ranks has told the leader of the same wait."""
        if self._last_long_wait is None:
            return False
        last, sent_at = self._last_long_wait
        is_recent = self._loop.clock.now() - sent_at < batching_pause(len(self.round.hosts))
        return is_recent and (last.call, last.absent) == (wait.call, wait.absent)

    def _forget(self, positions: set[int]) -> None:
        self._others -= positions
        self._at_work -= positions
        self.is_leader = all(self.round.position < other for other in self._others)
        for id, question in list(self._questions.items()):
            question.awaited.difference_update(positions)
            if not question.awaited:
                self._close_question(id)

    def _close_question(self, id: int) -> None:
        if question := self._questions.pop(id, None):
            question.done(question.answers)

    def _on_evidence(
        self, sender: int, message: messages.NewEvidence | messages.RanksEnded
    ) -> None:
        clock_offset = self._loop.clock.now() - message.sent_at
        for evidence in message.ranks:
            evidence.arrived_from_other_host(clock_offset, self._remote_evidence.get(evidence.rank))
            self._remote_evidence[evidence.rank] = evidence
            super().note(evidence)

    def _on_ranks_ended(self, sender: int, message: messages.RanksEnded) -> None:
        self._on_evidence(sender, message)
        self._at_work.discard(sender)
        self.job_failure = self.job_failure or message.failure

    def _on_halt(self, sender: int, message: messages.Halt) -> None:
        self.leaders_decision = message.decision

    def _on_regroup(self, sender: int, message: messages.Regroup) -> None:
        self.regroup = message.reason

    def _on_ask(self, sender: int, message: messages.Ask) -> None:
        def reply(value: Any) -> None:
            if message.id is not None:
                self.tell(sender, messages.Answer(message.id, value))

        self._requests.submit(message.request, reply)

    def _on_answer(self, sender: int, message: messages.Answer) -> None:
        question = self._questions.get(message.id)
        if question is None:  # The answer is too late.
            return
        question.awaited.discard(sender)
        if message.value is not None:
            question.answers.append(protocol.convert(message.value, question.expected))
            if question.on_each:
                question.on_each(question.answers[-1])
        if not question.awaited:
            self._close_question(message.id)

    def _on_events(self, sender: int, message: messages.Events) -> None:
        clock_offset = time.time() - message.sent_at
        for event in message.events:
            self._events.publish(Event(event.time + clock_offset, event.change, is_remote=True))
        if message.wants_receipt:
            self.tell(sender, messages.Ask(None, SendMoreOutput()))
