"""Writes a whole file for the user, and keeps all that the user has set up at its path.

The result is that of `open(path, "wb").write(data)`, but a failure does not cost the old content.
The data first goes into a *draft* beside the file, which gets the file's attributes and is then
renamed over it. Where a rename would change more than the content, the file is overwritten instead.
"""

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from oarlock import interrupts, linux


class _Attributes(NamedTuple):
    mode: int
    user: int
    group: int
    extended: dict[str, bytes]  # These include access control lists.


def write_file(path: str, data: bytes, *, wait_for_reader: bool = True) -> None:
    """Make `data` the content of the file at `path`, and write it through to the disk.

    A device or a pipe is simply written to. Without `wait_for_reader`, a named pipe that nobody
    reads is an error. Every OSError names `path`.
    """
    try:
        old = _status(path)
        if old is not None and _is_stream(old):
            _write_stream(path, data, wait_for_reader)
        else:
            _write_regular_file(path, data, old)
    except OSError as error:
        if error.errno is None:  # A signal handler has raised it.
            raise
        raise OSError(error.errno, error.strerror, path) from None


def clear_file(path: str) -> None:
    """Get rid of a file's content. Remove the file too, if `write_file` would make one like it."""
    old = _status(path)
    if old is None or _is_stream(old):
        return
    target = os.path.realpath(path)
    with contextlib.suppress(OSError), _Draft(target, mode=0o666) as draft:
        if old.st_nlink == 1 and _attributes(draft.open()) == _attributes(target):
            os.unlink(target)
            return
    with contextlib.suppress(FileNotFoundError):  # Hosts that share a folder all clear it at once.
        os.truncate(path, 0)


def copy_attributes(source: str, target: str | int) -> None:
    """Give `target` the owner, group, mode and extended attributes of `source`."""
    wanted = _attributes(source)
    present = _attributes(target)
    # Some file systems refuse all such changes, so only those that are needed are made.
    if (present.user, present.group) != (wanted.user, wanted.group):
        os.chown(target, wanted.user, wanted.group)
    for name in present.extended.keys() - wanted.extended.keys():
        os.removexattr(target, name)
    for name, value in wanted.extended.items() - present.extended.items():
        os.setxattr(target, name, value)
    if _attributes(target).mode != wanted.mode:
        os.chmod(target, wanted.mode)


def _attributes(file: str | int) -> _Attributes:
    status = os.stat(file)
    try:
        names = os.listxattr(file)
    except OSError as error:
        if error.errno not in (errno.ENOTSUP, errno.ENOSYS):
            raise
        names = []
    extended = {name: os.getxattr(file, name) for name in names}
    return _Attributes(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, extended)


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None


def _is_stream(status: os.stat_result) -> bool:
    """Say whether this is no regular file, or is the one that stands behind /dev/stdout."""
    for descriptor in 1, 2:
        with contextlib.suppress(OSError):
            if os.path.samestat(status, os.fstat(descriptor)):
                return True
    return not stat.S_ISREG(status.st_mode)


def _is_descriptor(path: str) -> bool:
    """Say whether a path is like /dev/fd/3, which would still lead to a file that was replaced."""
    return os.path.realpath(os.path.dirname(path)).startswith("/proc/")


def _write_stream(path: str, data: bytes, wait_for_reader: bool) -> None:
    flags = os.O_WRONLY | os.O_NOCTTY
    if os.path.isfile(path):
        flags |= os.O_APPEND
    if not wait_for_reader:
        flags |= os.O_NONBLOCK
    with _opened(path, flags) as descriptor:
        os.set_blocking(descriptor, True)
        _write_all(descriptor, data)


def _write_regular_file(path: str, data: bytes, old: os.stat_result | None) -> None:
    target = os.path.realpath(path)
    if old is None:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with _Draft(target, mode=0o666) as draft:
            draft.write(data)
            draft.rename()
        return
    # Opening the file refuses one that is read-only, which a rename would not.
    with _opened(path, os.O_WRONLY) as file, _Draft(target, mode=0o600) as draft:
        try:
            descriptor = draft.open()
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT):
                raise
            _overwrite(file, data, None)  # The folder takes no new files.
            return
        draft.write(data)
        if old.st_nlink == 1 and not _is_descriptor(path):
            # These calls fail for another user's file, and for one that is a mount point.
            with contextlib.suppress(OSError):
                copy_attributes(target, descriptor)
                draft.rename()
                return
        _overwrite(file, data, draft)


@interrupts.defer
def _overwrite(file: int, data: bytes, draft: "_Draft | None") -> None:
    """Write over a file. If the process is killed halfway, the draft remains as a whole copy."""
    with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
        fcntl.flock(file, fcntl.LOCK_EX)
    if draft is not None:
        draft.give_name()
    view = memoryview(data)
    # The part that needs new space comes first, so that a full disk leaves the old content whole.
    old_size = os.lseek(file, 0, os.SEEK_END)
    try:
        _write_all(file, view[old_size:])
        os.fsync(file)
    except OSError:
        os.ftruncate(file, old_size)
        raise
    try:
        os.lseek(file, 0, os.SEEK_SET)
        _write_all(file, view[:old_size])
        os.ftruncate(file, len(data))
        os.fsync(file)
    except OSError as error:
        if draft is None:
            raise
        draft.is_kept = True
        raise OSError(error.errno, f"{error.strerror}; the data is in {draft.path}") from None


class _Draft:
    """A hidden file beside `target`. It is removed at the end of a `with` block."""

    def __init__(self, target: str, mode: int) -> None:
        self._target = target
        self._mode = mode
        self._folder, name = os.path.split(target)
        self.path = os.path.join(self._folder, f".{name[:50]}.{os.urandom(6).hex()}")
        self.is_kept = False
        self._descriptor: int | None = None

    def __enter__(self) -> "_Draft":
        return self

    @interrupts.defer
    def __exit__(self, *_: object) -> None:
        if not self.is_kept:
            with contextlib.suppress(OSError):
                os.unlink(self.path)
        if self._descriptor is not None:
            os.close(self._descriptor)

    def open(self) -> int:
        """Create the file unless that has been done, and return its descriptor."""
        if self._descriptor is None:
            try:
                os.stat("/proc/self/fd")  # Without /proc, the file could not be given a name.
                # The file has no name until it is whole, so a killed process leaves nothing.
                self._descriptor = os.open(self._folder, os.O_TMPFILE | os.O_WRONLY, self._mode)
            except OSError:  # Some file systems, such as NFS, have no O_TMPFILE.
                flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY
                self._descriptor = os.open(self.path, flags, self._mode)
        return self._descriptor

    def write(self, data: bytes) -> None:
        _write_all(self.open(), data)
        os.fsync(self.open())

    def give_name(self) -> None:
        if os.path.exists(self.path):
            return
        # Python follows the link in /proc only if it is given a folder's descriptor.
        with _opened(self._folder, os.O_PATH) as folder:
            os.link(linux.reopen(self.open()), os.path.basename(self.path), dst_dir_fd=folder)

    def rename(self) -> None:
        """Put the draft in the target's place."""
        self.give_name()
        os.replace(self.path, self._target)
        # The file is in place by now. Not every folder may be read, or can be synchronized.
        with contextlib.suppress(OSError), _opened(self._folder, os.O_RDONLY) as folder:
            os.fsync(folder)


@contextlib.contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _write_all(descriptor: int, data: bytes | memoryview) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]
