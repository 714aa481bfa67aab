"""A rank's connection to its agent. The other end is in `launcher/ranks/connections.py`.

A message is one line: an @, a word, and then the fields, each as the hexadecimal of its UTF-8.
For example, "@hello 3132 2f7079" says that this is rank 12, run by /py. All other lines on the
socket are stacks, which faulthandler writes to it directly.
"""

import _io
import _socket
import marshal
import os
import sys
import threading
from os import getpid  # A script that replaces os.getpid does not affect this name.

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_LONGEST_FIELD = 100_000  # characters


class AgentConnection:
    """The socket to the agent. Sending never raises, whatever the script has done to it."""

    def __init__(self, rank: str, stderr_inode: str, path: str) -> None:
        self.descriptor = _open_socket(path).detach()
        self.rank = rank
        self.reports_crashes = False  # faulthandler writes to the socket on a fatal signal
        self.on_next_attempt: list[Callable[[], None]] = []
        self._path = path
        self._pid = getpid()
        self._inode = os.fstat(self.descriptor).st_ino
        self._stderr_inode = int(stderr_inode)
        self._sending = threading.Lock()
        self.send("hello", rank, sys.executable)

    def is_inherited(self) -> bool:
        """Return whether this process is a forked child, which must not speak for the rank."""
        return getpid() != self._pid

    def is_open(self) -> bool:
        """Return whether this process may use the descriptor.

        A script may close descriptors that it does not know, and a file may then reuse the number.
        """
        return not self.is_inherited() and _refers_to(self.descriptor, self._inode)

    def is_sending(self) -> bool:
        """Return whether a message is half written. A signal handler must not send one then."""
        return self._sending.locked()

    def send(self, word: str, *fields: object, wait: bool = False) -> bool:
        """Send a message, and return False if that was not possible.

        With `wait`, return only once the agent has acted on the message.
        """
        if not self.is_open():
            return False
        unsent = _message(word, fields)
        try:
            with self._sending:
                while unsent:
                    written = os.write(self.descriptor, unsent)
                    unsent = unsent[written:]
                if wait:
                    return bool(os.read(self.descriptor, 1))
                return True
        except OSError:
            return False

    def ask(self, word: str, *fields: object) -> "tuple[list[str], _socket.socket]":
        """Send a question. Return the words of the answer, and a socket that the caller closes.

        Each question has a socket of its own, so any thread or forked child may ask, and an
        interrupt leaves no answer unread. Raises OSError if the agent cannot be reached.
        """
        unix_socket = self.open_line(word, *fields)
        return unix_socket.recv(4096).decode().split(), unix_socket

    def open_line(self, word: str, *fields: object) -> _socket.socket:
        """Send a message on a socket of its own, and return that. Raises OSError."""
        unix_socket = _open_socket(self._path)
        unix_socket.sendall(_message(word, (self.rank, *fields)))
        return unix_socket

    def enter_next_attempt(self, rank: str) -> None:
        """Go on as a rank of the next attempt, which knows nothing of what came before."""
        self.rank = rank
        for forget in self.on_next_attempt:
            forget()

    def receives_stderr(self) -> bool:
        """Return whether a traceback that Python prints would end up with the agent."""
        # PyTorch's hook catches the traceback in a buffer, only to put a prefix on its lines.
        is_usual_stream = sys.stderr is sys.__stderr__ or isinstance(sys.stderr, _io.StringIO)
        return is_usual_stream and _refers_to(2, self._stderr_inode)

    def try_patch(self, patch: "Callable[[AgentConnection], None]") -> None:
        """Install one of the bootstrap's patches, and go on without it if it fails."""
        try:
            patch(self)
        except Exception as error:
            self.log_failure(patch, error)

    def log_failure(self, patch: "Callable[..., None]", error: Exception) -> None:
        if sys.flags.verbose:
            print(f"oarlock: {patch.__name__} failed: {error!r}", file=sys.stderr)

    def close(self) -> bool:
        """Close this process's copy of the socket. Return False if it was closed already."""
        was_open = _refers_to(self.descriptor, self._inode)
        if was_open:
            os.close(self.descriptor)
        self.descriptor = -1
        return was_open


def connect(address: str) -> "AgentConnection | None":
    """Connect to the agent at RANK:STDERR_INODE:SOCKET_PATH, or return None if that fails.

    The job may be over, this process may be in a container that cannot see the socket, or an audit
    hook may forbid sockets.
    """
    try:
        rank, stderr_inode, path = address.split(":", 2)
        changes = _catch_up(f"{path}-{os.environ.get('OARLOCK_ATTEMPT')}-{rank}")
        return AgentConnection(changes.get("RANK") or rank, stderr_inode, path)
    except Exception:
        return None


def _catch_up(path: str) -> "dict[str, str | None]":
    """Set and return the variables that have changed, if our wrapper has outlived its attempt."""
    try:
        with open(path, "rb") as file:
            changes: dict[str, str | None] = marshal.load(file)
    except OSError:
        return {}
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    return changes


def _open_socket(path: str) -> _socket.socket:
    unix_socket = _socket.socket(_socket.AF_UNIX)
    unix_socket.setblocking(True)  # The script may have set a default timeout.
    # The abstract address outlasts a cleaning of /tmp. A container may see only the file.
    if unix_socket.connect_ex("\0" + path):
        unix_socket.connect(path)
    return unix_socket


def _message(word: str, fields: "tuple[object, ...]") -> bytes:
    encoded = [_encode(field) for field in fields]
    # The first newline ends any line that faulthandler has left unfinished.
    return ("\n@" + " ".join([word, *encoded]) + "\n").encode()


def _refers_to(descriptor: int, inode: int) -> bool:
    try:
        return os.fstat(descriptor).st_ino == inode
    except OSError:
        return False


def _encode(field: object) -> str:
    text = str(field)
    if len(text) > _LONGEST_FIELD:
        half = _LONGEST_FIELD // 2
        text = text[:half] + "\n[...]\n" + text[-half:]
    return text.encode("utf-8", "backslashreplace").hex()
