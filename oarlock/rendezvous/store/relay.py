"""Takes the place of the store's state on a host whose job keeps that state at its hub."""

from collections.abc import Callable, Sequence

from oarlock.rendezvous import protocol
from oarlock.rendezvous.store import messages
from oarlock.rendezvous.store.generation import Respond
from oarlock.rendezvous.store.messages import Answer, Operation, RankExit, Requester
from oarlock.rendezvous.store.state import Observer


class _SharedQuestion:
    """A question that several of this host's ranks are asking."""

    def __init__(self, operation: Operation, first: Requester) -> None:
        self.operation = operation
        self.asked_for = [first]  # These get the answer that is on its way.
        # These asked later, and may have said something since that this answer would miss.
        self.next_in_line: list[Requester] = []


class Relay:
    """Passes the ranks' requests to the hub, and the hub's answers back.

    While ranks wait for a straggler, all of them ask the same question again and again. The relay
    has only one copy of such a question at the hub at any time.
    """

    def __init__(
        self,
        respond: Respond,
        observer: Observer,
        forward: Callable[[Requester, Operation], None],
        forward_exit: Callable[[RankExit], None],
    ) -> None:
        self.ranks_by_pid: dict[int, int] = {}  # for the processes that have joined
        self._ranks_by_client: dict[bytes, int] = {}
        self._respond = respond
        self._observer = observer
        self._forward = forward
        self._forward_exit = forward_exit
        self._questions: dict[bytes, _SharedQuestion] = {}  # by their encoding
        self._at_hub: dict[Requester, bytes] = {}  # who stands for each question at the hub

    def handle(self, requester: Requester, operation: Operation) -> None:
        rank = self._ranks_by_client.get(requester.client)
        if isinstance(operation, messages.Join):
            self._ranks_by_client[requester.client] = operation.rank
            self.ranks_by_pid[operation.pid] = operation.rank
        if rank is not None and isinstance(operation, messages.Waiting):
            # The report has a time on this host's clock, so this host's agent answers it.
            self._respond([requester], messages.Done(self._observer(rank, operation)))
        elif rank is not None and isinstance(operation, messages.FindBehind | messages.FindMissing):
            self._share(requester, operation)
        else:
            self._forward(requester, operation)

    def add_exit(self, exit: RankExit) -> None:
        if exit.pid is None or exit.pid in self.ranks_by_pid:
            self._forward_exit(exit)

    def deliver(self, requesters: Sequence[Requester], answer: Answer) -> None:
        """Pass on an answer from the hub."""
        recipients = []
        for requester in requesters:
            if requester in self._at_hub:
                recipients += self._finish_question(self._at_hub.pop(requester))
            else:
                recipients.append(requester)
        self._respond(recipients, answer)

    def _share(self, requester: Requester, operation: Operation) -> None:
        key = protocol.encode(operation)
        if key in self._questions:
            self._questions[key].next_in_line.append(requester)
        else:
            self._questions[key] = _SharedQuestion(operation, requester)
            self._ask_hub(key)

    def _ask_hub(self, key: bytes) -> None:
        question = self._questions[key]
        self._at_hub[question.asked_for[0]] = key
        self._forward(question.asked_for[0], question.operation)

    def _finish_question(self, key: bytes) -> list[Requester]:
        """Return who gets the answer that has come, and ask once more for any who came later."""
        question = self._questions[key]
        answered = question.asked_for
        if question.next_in_line:
            question.asked_for = question.next_in_line
            question.next_in_line = []
            self._ask_hub(key)
        else:
            del self._questions[key]
        return answered
