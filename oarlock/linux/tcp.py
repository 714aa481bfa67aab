"""What the kernel knows about TCP connections. It sees each packet, where a program sees messages.

The layouts are those of `struct tcp_info` in linux/tcp.h, and of linux/inet_diag.h.
"""

import contextlib
import functools
import math
import os
import socket
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

ESTABLISHED = 1
SYN_SENT = 2
_CLOSED = 7
# The other states in which data can be on its way: FIN_WAIT1, CLOSE_WAIT, LAST_ACK and CLOSING.
_CLOSING_STATES = 4, 8, 9, 11

_INFO = struct.Struct("=BxBB20xI24xII84xI4xI")
_THIN_LINEAR_TIMEOUTS = 16
# With so many seconds between its tries, the kernel gives up on an idle connection after 15
# minutes, as it does on a busy one.
_ASK_EVERY = 7
_MOST_TRIES = 127

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_REQUEST_DUMP = 0x301
_INET_DIAG_INFO = 2
_HEADER = struct.Struct("=IHH8x")  # a netlink message's length, type and flags
_QUERY = struct.Struct("=BBBxI48x")  # the family, the protocol, the wanted attributes, the states
_SOCKET = struct.Struct("=24x16s20xI4xI")  # the other end's address, the queued bytes, the inode
_ATTRIBUTE = struct.Struct("=HH")  # its length and its type
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"


class TcpInfo(NamedTuple):
    state: int
    retransmissions: int  # So often in a row has a packet been sent again for lack of an answer.
    probes: int  # So many keepalive or window probes in a row have got no answer.
    has_unsent: bool
    has_unacknowledged: bool
    silent_for: float  # Nothing has come from the other host for so many seconds.
    packets_received: int  # This counts only those with data. It is 0 if the kernel cannot say.

    @property
    def is_sending(self) -> bool:
        return self.state != _CLOSED and (self.has_unsent or self.has_unacknowledged)

    @property
    def awaits_answer(self) -> bool:
        """Bytes that only wait for the receiver to make room do not count."""
        return self.has_unacknowledged or self.probes > 0


class TcpConnection(NamedTuple):
    address: str  # This is the other host's.
    inode: int  # This is 0 once all processes have closed the socket.
    queued: int  # So many bytes have yet to be acknowledged. The stream's end counts as one.
    info: TcpInfo


def is_tcp(connection: socket.socket) -> bool:
    """Tell a TCP socket from a Unix one, also once it is closed."""
    # `connection.family` makes an enum, and would swallow a ValueError from a signal handler.
    return super(socket.socket, connection).family != socket.AF_UNIX


def info_of(connection: socket.socket) -> TcpInfo:
    """Raises OSError if the socket is of another kind."""
    return _parse_info(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _INFO.size))


@functools.cache
def counts_packets() -> bool:
    """Say whether `packets_received` works. It does not before Linux 4.6, or in some sandboxes."""
    with contextlib.suppress(OSError), socket.socket() as connection:
        connection.settimeout(5)
        connection.bind(("127.0.0.1", 0))
        connection.connect(connection.getsockname())  # TCP lets a socket connect to itself.
        connection.send(b".")
        connection.recv(1)
        return info_of(connection).packets_received > 0
    return False


def retry_promptly(connection: socket.socket) -> None:
    """Keep the pause between the first few tries from doubling, while there is little to send."""
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, _THIN_LINEAR_TIMEOUTS, 1)


def keep_asking(connection: socket.socket) -> None:
    """Have the kernel probe the other host whenever the connection is idle."""
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _ASK_EVERY)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _ASK_EVERY)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _MOST_TRIES)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def copy_of(descriptor: int) -> socket.socket:
    """Return a second handle on a socket that other code owns. Raises OSError."""
    # With this flag, Python leaves the socket non-blocking even if there is a default timeout.
    return socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)


def connections() -> list[TcpConnection]:
    """Return this host's connections, whoever owns them. Raises OSError if the kernel cannot."""
    states = sum(1 << state for state in (ESTABLISHED, SYN_SENT, *_CLOSING_STATES))
    found = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        for family in socket.AF_INET, socket.AF_INET6:
            query = _QUERY.pack(family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), states)
            for answer in _ask(kernel, query):
                address, queued, inode = _SOCKET.unpack_from(answer)
                info = _parse_info(_find_info(answer))
                found.append(TcpConnection(_as_text(family, address), inode, queued, info))
    return found


def inodes_of(pids: Iterable[int]) -> set[int]:
    """Return the inodes of the sockets that these processes hold."""
    inodes = set()
    for pid in pids:
        with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
            for descriptor in descriptors:
                with contextlib.suppress(OSError):
                    kind, _, inode = os.readlink(descriptor).partition(":")
                    if kind == "socket":
                        inodes.add(int(inode.strip("[]")))
    return inodes


def _parse_info(data: bytes) -> TcpInfo:
    fields = _INFO.unpack_from(data.ljust(_INFO.size, b"\0"))  # Old kernels have fewer fields.
    state, retransmissions, probes, unacknowledged, *rest = fields
    since_data_ms, since_answer_ms, unsent, packets = rest
    silent_for = min(since_data_ms, since_answer_ms) / 1000
    if state == SYN_SENT:
        silent_for = math.inf
    return TcpInfo(
        state, retransmissions, probes, unsent > 0, unacknowledged > 0, silent_for, packets
    )


def _ask(kernel: socket.socket, query: bytes) -> Iterator[bytes]:
    """Send a query, and yield the body of each answer."""
    header = _HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _REQUEST_DUMP)
    kernel.send(header + query)
    while True:
        data = kernel.recv(1 << 16)
        start = 0
        while start < len(data):
            length, kind, _ = _HEADER.unpack_from(data, start)
            if kind != _SOCK_DIAG_BY_FAMILY:  # This is the end, or the kernel lacks the family.
                return
            yield data[start + _HEADER.size : start + length]
            start += _padded(length)


def _find_info(answer: bytes) -> bytes:
    start = _SOCKET.size
    while start < len(answer):
        length, kind = _ATTRIBUTE.unpack_from(answer, start)
        if kind == _INET_DIAG_INFO:
            return answer[start + _ATTRIBUTE.size : start + length]
        start += _padded(length)
    return b""


def _padded(length: int) -> int:
    return (length + 3) // 4 * 4


def _as_text(family: int, address: bytes) -> str:
    if family == socket.AF_INET:
        return socket.inet_ntoa(address[:4])
    if address.startswith(_IPV4_IN_IPV6):
        return socket.inet_ntoa(address[12:])
    return socket.inet_ntop(family, address)
