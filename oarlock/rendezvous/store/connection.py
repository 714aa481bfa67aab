"""Sends requests to the store and receives its replies, from any thread and after a fork."""

import itertools
import os
import threading
from typing import Any

import zmq

from oarlock import interrupts
from oarlock.errors import Error
from oarlock.rendezvous import protocol
from oarlock.rendezvous.keys import SAME_TOKEN, Keys
from oarlock.rendezvous.links import Link
from oarlock.rendezvous.sockets import Socket, find_unix, shared_socket
from oarlock.rendezvous.store import messages
from oarlock.rendezvous.store.messages import Done, Lost, Operation, Outdated, Refused

_ABSTRACT_ADDRESS = "ipc://@"  # A store without an agent has a Unix socket that is not a file.
_PATIENCE = 300  # A live server may take this many seconds over a request that needs no waiting.


# A rank that outlives its attempt meets a new store, perhaps under a new number.
_attempts_survived = 0
_new_rank: int | None = None


def enter_next_attempt(rank: int) -> None:
    """Have every Connection of this process join the store again before its next request."""
    global _attempts_survived, _new_rank
    _attempts_survived += 1
    _new_rank = rank


class ClientSocket:
    """One socket to the store. Only one thread may use it at a time.

    A signal handler may use it too, so callers defer signals from a request until its answer.
    """

    def __init__(self, address: str, keys: Keys | None = None) -> None:
        self.has_agent = keys is None and not address.startswith(_ABSTRACT_ADDRESS)
        self._address = address
        self._link: Link | None = None
        self.socket: Socket
        if keys is None:
            self.socket = shared_socket(zmq.DEALER)
            self.socket.linger = 0
            self.socket.reconnect_ivl = 10
            self.socket.connect(find_unix(address) or address)
        else:
            self._link = Link(address, keys, protocol.MAX_MESSAGE)
            self.socket = self._link.socket
        self._ids = itertools.count(1)
        self._answers: dict[int, messages.Answer | None] = {}  # None while it is awaited

    def close(self) -> None:
        self.socket.close()
        if self._link:
            self._link.monitor.close()

    def send(self, operation: Operation) -> int:
        """Send a request, and return the id to pass to `receive` or to `forget`."""
        id = self.new_id()
        self.socket.send(protocol.encode(messages.Request(id, operation)))
        return id

    def new_id(self) -> int:
        """Return the id for a message that is about to be sent, and begin to await its reply."""
        id = next(self._ids)
        self._answers[id] = None
        return id

    def notify(self, operation: Operation) -> None:
        """Send a request whose answer does not matter."""
        self.forget(self.send(operation))

    def receive(self, id: int, timeout: float) -> Done | Lost | Outdated | None:
        """Return a request's answer, or None if it does not come in time.

        Raises ValueError if the store refuses the request.
        """
        while (answer := self._answers[id]) is None:
            if not self.socket.poll(round(timeout * 1000)):
                return None
            reply = protocol.decode(self.socket.recv(), messages.Reply)
            # A reply to a request that the server could not read is taken to be for this one.
            answered = reply.id or id
            if answered in self._answers:
                self._answers[answered] = reply.answer
        self.forget(id)
        if isinstance(answer, Refused):
            raise ValueError(answer.reason)
        return answer

    def forget(self, id: int) -> None:
        self._answers.pop(id, None)

    @interrupts.defer
    def ask(self, operation: Operation, expected: Any = None) -> Any:
        """Make a request that needs no waiting, and return its value, of the `expected` type.

        A request about a generation that has ended has no value, and None is returned for it.
        """
        return self.await_value(self.send(operation), expected)

    def await_value(self, id: int, expected: Any = None) -> Any:
        """Do the second half of `ask`, for a message that has been sent already."""
        # The wait is cut into slices, so that hours spent suspended count as one second.
        for _ in range(_PATIENCE):
            answer = self.receive(id, 1)
            if isinstance(answer, Done):
                return protocol.convert(answer.value, expected)
            if answer is not None:
                return None
            interrupts.deliver()
            if self.socket.closed or not self._may_still_answer():
                break
        raise Error(f"the rendezvous at {self._address} does not answer; has its job ended?")

    def _may_still_answer(self) -> bool:
        if self._link:
            if self._link.check() == "refused":
                raise Error(
                    f"whatever is at {self._address} refuses this job's token; {SAME_TOKEN}"
                )
            return self._link.state != "lost"
        return find_unix(self._address) is not None


class Connection:
    """Gives each thread of a rank its own socket to the store.

    A store without an agent learns of a rank's exit when its `lifeline` closes, so the connection
    keeps that object alive.
    """

    def __init__(
        self,
        address: str,
        job_id: str,
        rank: int,
        lifeline: object = None,
        keys: Keys | None = None,
    ) -> None:
        self.master = ""  # Over TCP, this is the store's address as this host sees it.
        self._keys = keys
        self._lifeline = lifeline
        self._address = address
        self._job_id = job_id
        self._rank = rank
        self._made_in = (0, 0)  # These are the pid and `_attempts_survived` of the sockets.
        self._joined_in = (0, 0)  # These are the same two, at the latest Join.

    def socket(self) -> ClientSocket:
        """Return the calling thread's socket."""
        # A socket that a child inherits loses messages silently.
        if self._made_in != (os.getpid(), _attempts_survived):
            self._local = threading.local()
            self._made_in = os.getpid(), _attempts_survived
        if not hasattr(self._local, "socket"):
            self._local.socket = self.new_socket()
        socket: ClientSocket = self._local.socket
        return socket

    @interrupts.defer
    def new_socket(self) -> ClientSocket:
        """Open another socket, and join the job on it."""
        socket = ClientSocket(self._address, self._keys)
        place = os.getpid(), _attempts_survived
        if _new_rank is not None:
            self._rank = _new_rank
        join = messages.Join(self._job_id, self._rank, os.getpid(), self._joined_in == place)
        self.joined: messages.Joined = socket.ask(join, messages.Joined)
        self._joined_in = place
        return socket
