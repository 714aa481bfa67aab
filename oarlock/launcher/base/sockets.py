"""A job's Unix sockets, and the private folder that names them.

A cleaner may empty the temporary folder at any time during a long job. So each socket listens at
two addresses. The one that is tried first is its path as an abstract address, which has no file to
lose. The file at that path serves ranks in another network namespace, such as a container's.
"""

import contextlib
import errno
import os
import selectors
import shutil
import socket
from collections.abc import Iterator

from oarlock import linux

PREFIX = "oarlock-"
SHARED_MEMORY = "/dev/shm"
_LONGEST_FOLDER = 85  # A socket's whole path may have at most 107 bytes.


@contextlib.contextmanager
def private_folder() -> Iterator[str]:
    """Make a folder that only this user can open, in the first place where its path is usable.

    If there is no such place, the path of a folder that does not exist is given.
    """
    for parent in _places():
        folder = os.path.join(parent, PREFIX + os.urandom(6).hex())
        if len(os.fsencode(folder)) <= _LONGEST_FOLDER and folder.isprintable():
            with contextlib.suppress(OSError):
                make_private_folder(folder)
                break
    try:
        yield folder
    finally:
        remove_folder(folder)


def make_private_folder(path: str) -> None:
    """Make a new folder that only this user can open. Raises OSError."""
    os.mkdir(path, 0o700)
    os.chmod(path, 0o700)  # The umask may have taken the owner's rights too.


def remove_with_folder(folder: str, name: str) -> None:
    """Have an entry of /dev/shm removed by whoever removes the job's folder, be it the keeper."""
    notes = _notes_of(folder)
    with contextlib.suppress(OSError):
        make_private_folder(notes)
    if linux.is_own_folder(notes):
        with contextlib.suppress(OSError), open(os.path.join(notes, name), "w"):
            pass


def _notes_of(folder: str) -> str:
    """Return the folder that has an empty file for each of a job's entries in /dev/shm.

    It lies beside those entries, because the temporary folder may be cleaned while the job runs.
    """
    return os.path.join(SHARED_MEMORY, f"{os.path.basename(folder)}-notes")


def remove_shared_memory(name: str) -> None:
    """Remove a file or a folder from /dev/shm."""
    path = os.path.join(SHARED_MEMORY, name)
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.unlink(path)


def remove_folder(folder: str) -> None:
    notes = _notes_of(folder)
    if linux.is_own_folder(notes):
        with contextlib.suppress(OSError):
            for name in os.listdir(notes):
                remove_shared_memory(name)
        shutil.rmtree(notes, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)


def find(name: str) -> set[str]:
    """Return the paths of the sockets with this name, of any user's jobs and of dead ones."""
    paths = {path.removeprefix("@") for path in linux.unix_socket_paths()}
    if not paths:  # There may be no /proc to list them.
        import glob

        for parent in _places():
            paths.update(glob.glob(f"{glob.escape(parent)}/{PREFIX}*/{name}"))
    found = set()
    for path in paths:
        folder, last = os.path.split(path)
        if last == name and os.path.basename(folder).startswith(PREFIX):
            found.add(path)
    return found


def _places() -> list[str]:
    places = ["/tmp", SHARED_MEMORY]
    if os.environ.get("TMPDIR"):
        with contextlib.suppress(OSError):  # It may be relative to a folder that has been deleted.
            places.insert(0, os.path.abspath(os.environ["TMPDIR"]))
    return places


class Listener:
    """Listens at both addresses of a path, and never blocks. Only this user and root get in."""

    def __init__(self, path: str) -> None:
        self._sockets = [_listen_at(linux.fileless_address(path))]
        if linux.is_own_folder(os.path.dirname(path)):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)  # An earlier attempt has left it.
            with contextlib.suppress(OSError):
                self._sockets.append(_listen_at(path))
        self._selector = selectors.DefaultSelector()
        for each in self._sockets:
            self._selector.register(each, selectors.EVENT_READ)
        self._spare = os.dup(self.fileno())

    def __enter__(self) -> "Listener":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def fileno(self) -> int:
        """Return a descriptor that is readable when a client waits, or -1 after `close`."""
        if not self._sockets:
            return -1
        return self._selector.fileno()

    def accept(self) -> tuple[socket.socket, object]:
        """Do what a socket's `accept` does. Raises BlockingIOError if no client waits."""
        while ready := self._selector.select(0):
            for key, _ in ready:
                assert isinstance(key.fileobj, socket.socket)
                if connection := self._admit(key.fileobj):
                    return connection, None
        raise BlockingIOError

    def close(self) -> None:
        if self._sockets:
            self._selector.close()
            os.close(self._spare)
        while self._sockets:
            self._sockets.pop().close()

    def _admit(self, listener: socket.socket) -> socket.socket | None:
        try:
            connection, _ = listener.accept()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            # A client that is left waiting would keep the descriptor readable for ever.
            os.close(self._spare)
            listener.accept()[0].close()
            self._spare = os.dup(self.fileno())
            return None
        _, uid = linux.peer_of(connection)
        if uid in (os.geteuid(), 0):
            return connection
        connection.close()
        return None


def accept_all(listener: Listener) -> Iterator[socket.socket]:
    with contextlib.suppress(BlockingIOError):
        while True:
            connection, _ = listener.accept()
            connection.setblocking(False)
            yield connection


def receive(connection: socket.socket, size: int) -> bytes | None:
    """Read without waiting. Return None if nothing has come, and b"" once the peer has gone."""
    try:
        return connection.recv(size, socket.MSG_DONTWAIT)
    except BlockingIOError:
        return None
    except OSError:
        return b""


def connect(path: str) -> socket.socket | None:
    """Connect to a Listener of this user's without waiting. Return None if there is none."""
    for address in linux.fileless_address(path), path:
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        if connection.connect_ex(address) == 0 and linux.is_own_user(connection):
            return connection
        connection.close()
    return None


def _listen_at(address: str) -> socket.socket:
    with contextlib.ExitStack() as undo:
        listener = undo.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        undo.pop_all()
    return listener
