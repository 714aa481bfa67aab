"""The loop that every ZeroMQ server of ours runs: read, decode, and then handle or refuse."""

from collections.abc import Callable, Sequence
from typing import Any

from oarlock.rendezvous import protocol
from oarlock.rendezvous.protocol import Refusal
from oarlock.rendezvous.sockets import Socket, is_readable

# A handler is given the client's identity, its message, and any raw frames that came after that.
Handler = Callable[[bytes, Any, Sequence[Any]], None]


def serve(
    socket: Socket,
    expected: Any,
    handle: Handler,
    refuse: Callable[[bytes, str], None],
    limit: int | None = None,
    joins: bool = False,
) -> None:
    """Handle the messages that wait on a ROUTER socket, or at most `limit` of them.

    A message that is not of the `expected` types is refused, and so is one whose handler raises
    Refusal. Any other exception is a fault of the server's own, and is left to propagate.

    With `joins`, the frames are pieces of one message.

    Without a limit the socket is left empty. That matters to an event loop, because ZeroMQ's
    descriptor signals only the change from empty to readable.
    """
    handled = 0
    while handled != limit and not socket.closed and is_readable(socket):
        handled += 1
        # Identities and messages are small, and quickest to copy. Further frames hold arrays.
        client = socket.recv()
        data = socket.recv()
        frames: list[Any] = []
        while socket.rcvmore:
            frames.append(socket.recv(copy=False))
        try:
            if joins:
                data, frames = _join([data, *frames]), []
            elif len(data) > protocol.MAX_MESSAGE:
                raise Refusal("the request's header is too large")
            handle(client, protocol.decode(data, expected), frames)
        except Refusal as refusal:
            refuse(client, str(refusal))


def _join(pieces: Sequence[Any]) -> bytes:
    if sum(map(len, pieces)) > protocol.MAX_JOINED:
        raise Refusal(f"a message between launchers is limited to {protocol.MAX_JOINED >> 20} MiB")
    return b"".join(pieces)
