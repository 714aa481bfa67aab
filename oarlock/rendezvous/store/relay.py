"""Takes the place of the store's state on a host whose job keeps that state at its hub.

A host's ranks mostly say the same things at about the same time, and the relay says them once:

| The ranks                                   | The relay                                         |
|---------------------------------------------|---------------------------------------------------|
| Join, reach a barrier, give up or exit      | Waits a moment for the others, and sends them all |
| Ask who is missing, or for addresses        | Asks once, and shares the answer                  |
| Follow the exits, or open a further socket  | Answers them itself                               |
"""

from collections.abc import Callable, Sequence
from functools import partial

from oarlock.env.rank_id import RankId
from oarlock.rendezvous import protocol
from oarlock.rendezvous.store import messages
from oarlock.rendezvous.store.exits import ExitLog
from oarlock.rendezvous.store.messages import (
    Answer,
    Done,
    Exits,
    Operation,
    Outdated,
    RankExit,
    Relayed,
    Requester,
    Respond,
)
from oarlock.rendezvous.store.outbox import Outbox, Timer
from oarlock.rendezvous.store.ranges import Ranges
from oarlock.rendezvous.store.state import Observer


class _SharedQuestion:
    """A question that several of this host's ranks are asking."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self.changes = 0  # This is the relay's count of them, at the time when it asked.
        self.asked_for: list[Requester] = []  # These get the answer that is on its way.
        # These asked later, and may have said something since that this answer would miss.
        self.next_in_line: list[Requester] = []
        self.answer: Answer | None = None


class Relay:
    """`ranks` are this host's. `timer` sets how long one of them waits for the others."""

    def __init__(
        self,
        ranks: Sequence[int],
        respond: Respond,
        send: Callable[[list[Relayed | RankExit]], None],
        timer: Timer,
    ) -> None:
        self.observer: Observer = lambda rank, report: 0.0  # The attempt sets this.
        self.ranks_by_pid: dict[int, int] = {}  # for the processes that have joined
        self._trainers = [rank for rank in ranks if not RankId.from_number(rank).is_server]
        self._respond = respond
        self._timer = timer
        self._outbox = Outbox(send, timer)
        self._exits = ExitLog(respond)
        self._joining: dict[tuple[bytes, int], messages.Join] = {}  # by client and id
        self._accepted: dict[messages.Join, Done] = {}
        self._ranks_by_client: dict[bytes, int] = {}
        self._questions: dict[bytes, _SharedQuestion] = {}  # by their encoding
        self._at_hub: dict[tuple[bytes, int], bytes] = {}  # who stands for each question there
        self._changes = 0  # This counts all that could make an earlier answer wrong.

    def handle(self, requester: Requester, operation: Operation) -> None:
        if isinstance(operation, messages.Join):
            self._join(requester, operation)
            return
        rank = self._ranks_by_client.get(requester.client)
        if rank is None:
            self._respond([requester], messages.Refused("join the job first"))
            return
        requester = requester._replace(rank=rank)
        match operation:
            case messages.Waiting():
                # The report has a time on this host's clock, so this host's agent answers it.
                self._respond([requester], Done(self.observer(rank, operation)))
            case messages.WatchExits():
                self._exits.watch(requester, operation)
            case messages.FindBehind() | messages.FindMissing() | messages.LookUp():
                self._share(requester, operation)
            case messages.Ping():
                self._changes += 1  # Only an answer that the hub gives from now on will do.
                self._share(requester, operation)
            case _:
                self._changes += 1
                self._pass_on(requester, operation)

    def add_exit(self, exit: RankExit) -> None:
        if exit.pid is not None and exit.pid not in self.ranks_by_pid:
            return
        self._changes += 1
        self._outbox.add_exit(exit)
        if exit.pid is not None or (exit.failed and not self._exits.has_failure):
            self._outbox.flush()
        else:
            self._outbox.flush_when_all_have_come("exit", exit.rank, lambda: self._trainers)

    def flush(self) -> None:
        """Send the hub all that is still held back."""
        self._outbox.flush()

    def deliver(self, requests: Sequence[tuple[bytes, int]], answer: Answer) -> None:
        """Pass on the hub's answer to some requests, each named by its client and its id."""
        recipients = []
        for client, id in requests:
            join = self._joining.pop((client, id), None)
            if join and isinstance(answer, Done):
                self._ranks_by_client[client] = join.rank
                self._accepted[join._replace(is_further=True)] = answer
            if (client, id) in self._at_hub:
                recipients += self._finish_question(self._at_hub.pop((client, id)), answer)
            else:
                recipients.append(Requester(client, id))
        self._respond(recipients, answer)

    def on_news(self, outdated: Outdated | None, exits: list[Exits]) -> None:
        """Bring the copy of the store's exits up to date. With `outdated`, they begin anew."""
        self._changes += 1
        if outdated:
            self._exits.entries.clear()
            self._exits.begin_generation(outdated)
            self._questions = {
                key: question for key, question in self._questions.items() if not question.answer
            }
        if exits:
            self._exits.add(exits)

    def _join(self, requester: Requester, join: messages.Join) -> None:
        if join in self._accepted:
            self._ranks_by_client[requester.client] = join.rank
            self._respond([requester], self._accepted[join])
            return
        is_first = join.rank in self._trainers and join.rank not in self.ranks_by_pid.values()
        self._changes += 1
        self.ranks_by_pid[join.pid] = join.rank
        self._joining[requester.client, requester.id] = join
        self._outbox.add(requester._replace(rank=join.rank), join)
        if is_first:
            self._outbox.flush_when_all_have_come("join", join.rank, lambda: self._trainers)
        else:
            self._outbox.flush()

    def _pass_on(self, requester: Requester, operation: Operation) -> None:
        outbox, rank = self._outbox, requester.rank
        if isinstance(operation, messages.Reached):
            outbox.add_progress(rank, operation)
            self._respond([requester], Done())
            return
        if isinstance(operation, messages.Set):  # Its value may fill a whole message.
            outbox.flush()
        outbox.add(requester, operation)
        if isinstance(operation, messages.Barrier):
            members = partial(self._own_among, operation.members)
            outbox.flush_when_all_have_come(("barrier", operation.name), rank, members)
        elif isinstance(operation, messages.GiveUp):
            topic = "give up", operation.generation, operation.scope
            outbox.flush_when_all_have_come(topic, rank, lambda: self._trainers)
        else:
            outbox.flush()

    def _own_among(self, members: Ranges) -> list[int]:
        if not members:
            return self._trainers
        spans = [range(start, stop, step) for start, stop, step in members if step]
        return [rank for rank in self._trainers if any(rank in span for span in spans)]

    def _share(self, requester: Requester, operation: Operation) -> None:
        key = protocol.encode(operation)
        question = self._questions.get(key)
        never_changes = isinstance(operation, messages.LookUp)
        if question and (never_changes or question.changes == self._changes):
            if question.answer:
                self._respond([requester], question.answer)
            else:
                question.asked_for.append(requester)
        elif question and not question.answer:
            question.next_in_line.append(requester)
        else:
            self._ask_hub(key, operation, [requester])

    def _ask_hub(self, key: bytes, operation: Operation, requesters: list[Requester]) -> None:
        question = self._questions[key] = _SharedQuestion(operation)
        question.changes = self._changes
        question.asked_for = requesters
        first = requesters[0]
        self._at_hub[first.client, first.id] = key
        self._outbox.add(first, operation)
        self._outbox.flush()

    def _finish_question(self, key: bytes, answer: Answer) -> list[Requester]:
        """Return who gets the answer that has come, and ask once more for any who came later."""
        question = self._questions[key]
        question.answer = answer
        if question.next_in_line:
            self._ask_hub(key, question.operation, question.next_in_line)
        elif not isinstance(question.operation, messages.LookUp):
            self._timer(partial(self._forget, key, question))
        return question.asked_for

    def _forget(self, key: bytes, question: _SharedQuestion) -> None:
        if self._questions.get(key) is question:
            del self._questions[key]
