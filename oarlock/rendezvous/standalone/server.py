"""The small process that hosts the store of a job without an agent. join.py starts it."""

import os
import selectors
import socket
import sys
import time
from collections.abc import Sequence
from typing import Any

import zmq

from oarlock import limits, linux
from oarlock.rendezvous import protocol, serving
from oarlock.rendezvous.keys import keys_from
from oarlock.rendezvous.links import Listener
from oarlock.rendezvous.protocol import Refusal
from oarlock.rendezvous.sockets import poll_timeout
from oarlock.rendezvous.standalone import messages
from oarlock.rendezvous.store.messages import (
    Answer,
    Done,
    RankExit,
    Refused,
    Reply,
    Request,
    Requester,
)
from oarlock.rendezvous.store.state import StoreState

_FIRST_RANK_WITHIN = 60.0  # Over TCP, the server ends if no rank comes in this many seconds.
_SPARE_DESCRIPTORS = 8


class UnixLifelines:
    """The lifelines of ranks on one host, which are connections to a Unix socket of their own.

    That socket has no file, so any user can reach it. Only processes of the server's own user are
    admitted, and only they learn the store's address and the job's id.
    """

    def __init__(self, listener: socket.socket, size: int, admitted: messages.Admitted) -> None:
        self._listener = listener
        self._size = size
        self._admitted = admitted
        self._ranks: dict[socket.socket, int | None] = {}  # None until the rank is admitted
        self._ever_admitted: set[int] = set()
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self.pollable: Any = self._selector.fileno()
        self._accept()  # The rank that has started this process is connected already.

    def find_exits(self) -> list[int]:
        """Admit new ranks, and return the ranks whose lifelines have closed."""
        exited = []
        for key, _ in self._selector.select(timeout=0):
            if key.fileobj is self._listener:
                self._accept()
            elif not self._answer(key.data):
                rank = self._close(key.data)
                if rank is not None:
                    exited.append(rank)
        return exited

    def until_check(self) -> float | None:
        return None  # Every change makes `pollable` readable.

    def are_all_closed(self) -> bool:
        return not self._ranks

    def _accept(self) -> None:
        if self._listener.fileno() < 0:  # The last rank was admitted a moment ago.
            return
        lifeline, _ = self._listener.accept()
        if not linux.is_own_user(lifeline):
            lifeline.close()
            return
        self._ranks[lifeline] = None
        self._selector.register(lifeline, selectors.EVENT_READ, data=lifeline)

    def _answer(self, lifeline: socket.socket) -> bool:
        """Answer an Admit. Return False if the lifeline has closed, or has sent anything else."""
        try:
            data = lifeline.recv(messages.MAX_LIFELINE_MESSAGE)
            if not data:
                return False
            answer = self._admit(lifeline, protocol.decode(data, messages.Admit))
            lifeline.send(protocol.encode(answer))
        except (OSError, Refusal):
            return False
        return True

    def _admit(
        self, lifeline: socket.socket, request: messages.Admit
    ) -> messages.Admitted | Refused:
        if request.size != self._size or request.rank in self._ever_admitted:
            return Refused(
                f"rank {request.rank} of {request.size} met another job, or a process that has its "
                "rank already; give each job its own MASTER_PORT, or start it with oarlock launch"
            )
        self._ranks[lifeline] = request.rank
        self._ever_admitted.add(request.rank)
        if len(self._ever_admitted) == self._size:  # This frees the address for a later job.
            self._selector.unregister(self._listener)
            self._listener.close()
        return self._admitted

    def _close(self, lifeline: socket.socket) -> int | None:
        """Close a lifeline, and return its rank if it had been admitted."""
        self._selector.unregister(lifeline)
        lifeline.close()
        return self._ranks.pop(lifeline)


class TcpLifelines:
    """The lifelines of ranks on several hosts, which are connections to the store's own socket."""

    def __init__(self, listener: Listener) -> None:
        self.pollable: Any = listener.monitor
        self._listener = listener
        self._ranks: dict[bytes, int] = {}
        self._any_rank_came = False
        self._deadline = time.monotonic() + _FIRST_RANK_WITHIN

    def add(self, client: bytes, rank: int) -> None:
        self._ranks[client] = rank
        self._any_rank_came = True

    def find_exits(self) -> list[int]:
        """Return the ranks whose lifelines have closed."""
        return [self._ranks.pop(client) for client in self._listener.absent(self._ranks)]

    def until_check(self) -> float | None:
        delay = self._listener.until_probe()
        if delay is None and not self._any_rank_came:
            return max(0.0, self._deadline - time.monotonic())
        return delay

    def are_all_closed(self) -> bool:
        if self._any_rank_came:
            return not self._ranks
        return time.monotonic() >= self._deadline


class Server:
    """Answers the ranks' requests to the store, and records an exit when a lifeline closes.

    Both kinds of lifelines are followed in the same way. `find_exits` is called whenever their
    `pollable` is readable, and at the latest after the seconds that `until_check` gives.
    """

    def __init__(self, request: messages.ServeOneHost | messages.ServeSeveralHosts) -> None:
        linux.allow_descriptors(8 * request.size + 256)
        self._listener = Listener(protocol.MAX_MESSAGE)
        self._lifelines: UnixLifelines | TcpLifelines
        if isinstance(request, messages.ServeOneHost):
            # Any user can reach an address that has no file, so the job's id is a secret.
            job_id = os.urandom(16).hex()
            self.address = self._listener.listen(f"ipc://@oarlock-{os.urandom(16).hex()}")
            self._listener.socket.disable_monitor()  # Nothing would read its events.
            self._lifelines = UnixLifelines(
                socket.socket(fileno=request.descriptor),
                request.size,
                messages.Admitted(self.address, job_id),
            )
        else:
            job_id = messages.SEVERAL_HOSTS_JOB_ID
            self.address = self._listen_over_tcp(request)
            self._lifelines = TcpLifelines(self._listener)
        self._state = StoreState(request.size, job_id, self._respond)

    def run(self) -> None:
        """Serve until the last lifeline has closed."""
        poller = zmq.Poller()
        poller.register(self._listener.socket, zmq.POLLIN)
        poller.register(self._lifelines.pollable, zmq.POLLIN)
        expected = Request | messages.HoldLifeline
        while True:
            exited = self._lifelines.find_exits()
            # What a rank said before it exited still counts, so that is handled first.
            serving.serve(self._listener.socket, expected, self._handle, self._refuse)
            for rank in exited:
                self._state.add_exit(RankExit(rank, None, "has exited"))
            if self._lifelines.are_all_closed():
                return
            poller.poll(poll_timeout(self._lifelines.until_check()))

    def _listen_over_tcp(self, request: messages.ServeSeveralHosts) -> str:
        try:
            return self._listener.listen(request.address, keys_from(request.token))
        except OSError as error:
            sys.exit(
                f"cannot listen on {request.address} ({error.strerror}); try another MASTER_PORT"
            )

    def _handle(
        self, client: bytes, message: Request | messages.HoldLifeline, frames: Sequence[Any]
    ) -> None:
        requester = Requester(client, message.id)
        if isinstance(message, Request):
            self._state.handle(requester, message.operation)
        elif isinstance(self._lifelines, TcpLifelines):
            self._lifelines.add(client, message.rank)
            self._respond([requester], Done())
        else:
            raise Refusal("on one host, a lifeline has a socket of its own")

    def _refuse(self, client: bytes, reason: str) -> None:
        self._respond([Requester(client, 0)], Refused(reason))

    def _respond(self, requesters: Sequence[Requester], answer: Answer) -> None:
        for requester in requesters:
            self._listener.send(requester.client, [protocol.encode(Reply(requester.id, answer))])


def _main() -> None:
    expected = messages.ServeOneHost | messages.ServeSeveralHosts
    request = protocol.decode(sys.stdin.buffer.read(), expected)
    try:
        if os.fork():  # The server must be no child of a rank, which might wait for it or kill it.
            os._exit(0)
        null = os.open(os.devnull, os.O_WRONLY)
        server = Server(request)
        # ZeroMQ would silently drop a rank for which it has no descriptor.
        limits.check_room(threads=0, descriptors=request.size + _SPARE_DESCRIPTORS)
    except Exception as error:
        sys.exit(str(limits.explain(error) or error))
    sys.stdout.buffer.write(protocol.encode(messages.Listening(server.address)))
    sys.stdout.buffer.flush()
    # The rank that has started this process reads both streams until they close.
    for stream in sys.stdout, sys.stderr:
        os.dup2(null, stream.fileno())
    server.run()
    os._exit(0)


if __name__ == "__main__":
    _main()
