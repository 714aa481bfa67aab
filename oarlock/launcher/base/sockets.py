"""The private folder that holds a job's Unix sockets."""

import contextlib
import os
import shutil
import socket
from collections.abc import Iterator

from oarlock.errors import MachineError

PREFIX = "oarlock-"
_LONGEST_FOLDER = 85  # A socket's whole path may have at most 107 bytes.


@contextlib.contextmanager
def private_folder() -> Iterator[str]:
    """Make a folder that only this user can open, in the first place where its path is usable."""
    for parent in filter(None, (os.environ.get("TMPDIR"), "/tmp", "/dev/shm")):
        folder = os.path.join(os.path.abspath(parent), PREFIX + os.urandom(6).hex())
        if len(os.fsencode(folder)) <= _LONGEST_FOLDER and folder.isprintable():
            with contextlib.suppress(OSError):
                os.mkdir(folder, 0o700)
                break
    else:
        raise MachineError("cannot make a folder in /tmp", "set TMPDIR to a short, writable path")
    try:
        yield folder
    finally:
        remove_folder(folder)


def remove_folder(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def listen(path: str) -> socket.socket:
    """Listen on a Unix socket without blocking, in place of any that an earlier attempt left."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return listener


def accept_all(listener: socket.socket) -> Iterator[socket.socket]:
    with contextlib.suppress(BlockingIOError):
        while True:
            connection, _ = listener.accept()
            connection.setblocking(False)
            yield connection
