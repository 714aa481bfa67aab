"""The files under --log-dir: a log for each rank, and the job's outcome."""

import contextlib
import errno
import os
import shlex
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from oarlock import limits, linux
from oarlock.env.plan import numbering
from oarlock.env.rank_id import RankId
from oarlock.env.spec import Spec
from oarlock.errors import SettingError
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.output.writer import Writer, advice

OUTCOME = "outcome.json"


class LogFile(NamedTuple):
    """A rank's open log."""

    path: str
    descriptor: int


def prepare_logs(spec: Spec) -> dict[int, LogFile]:
    """Create the log folder, and return the open logs by rank.

    This is called before any rank starts, so that a bad folder stops the job at once. In a job of
    several hosts the ranks are not known yet, so `Logs.begin` opens their logs instead.
    """
    if not spec.log_dir:
        return {}
    from oarlock import writing  # A job without --log-dir starts sooner without it.

    with _blaming_log_dir():
        os.makedirs(spec.log_dir, exist_ok=True)
        # An earlier job's outcome would pass for this job's.
        writing.clear_file(os.path.join(spec.log_dir, OUTCOME))
    if spec.cluster:
        return {}
    (ranks,) = numbering([spec.host])
    return _open_logs(spec, ranks, truncate=spec.log_overwrite)


class Logs:
    """The ranks' logs. Without --log-dir there are none, and writing to one does nothing.

    `say` tells the user of a write that has failed. The job goes on regardless. `on_lines` gets
    each rank's lines too, whether or not it has a log.
    """

    def __init__(
        self,
        loop: Loop,
        files: dict[int, LogFile],
        say: Callable[[str], None],
        on_lines: Callable[[int, bytes], None],
    ) -> None:
        self.writer = Writer(loop, self._on_write_error, of_lines=True)
        self.command: Sequence[str] = ()  # This names the job in a log that it appends to.
        self._loop = loop
        self._files = files
        self._say = say
        self._on_lines = on_lines
        self._has_warned = False

    def begin(self, spec: Spec, ranks: Iterable[int], attempt: int) -> None:
        """Open any log that an attempt's ranks lack, and mark where it begins after earlier ones.

        Raises SettingError, which is a ValueError, if a log cannot be opened.
        """
        ranks = list(ranks)
        missing = [rank for rank in ranks if rank not in self._files]
        self._files |= _open_logs(spec, missing, truncate=spec.log_overwrite and attempt == 0)
        if attempt > 0:
            self.restore()
        for rank in ranks:
            if attempt > 0:
                self._append(rank, b"--- oarlock: attempt %d ---\n" % attempt)
            elif rank in self._files:
                self.writer.submit(partial(_write_separator, self._files[rank], self.command))

    def path(self, rank: int) -> str | None:
        """Return the path of a rank's log, or None if it has no log."""
        if rank not in self._files:
            return None
        return self._files[rank].path

    def write(self, rank: int, data: bytes) -> None:
        self._on_lines(rank, data)
        self._append(rank, data)

    def _append(self, rank: int, data: bytes) -> None:
        if rank in self._files:
            self.writer.write(self._files[rank].descriptor, data)

    def restore(self) -> None:
        """Write any log again that has been deleted. Call this only while no rank runs.

        A script may be emptying its output folder, and would fail if a file came back meanwhile.
        """
        if self._files:
            self.writer.submit(partial(self._restore_files, list(self._files.values())))

    def write_outcome(self, folder: str, text: str) -> None:
        """Write outcome.json, after all that has been queued for the logs."""
        self.writer.submit(partial(self._write_file, os.path.join(folder, OUTCOME), text))

    def _on_write_error(self, descriptor: int, error: OSError) -> None:
        path = next(file.path for file in self._files.values() if file.descriptor == descriptor)
        self._warn(path, error)

    def _warn(self, path: str, error: OSError) -> None:
        if not self._has_warned:  # A full disk makes every rank's log fail.
            self._has_warned = True
            self._say(
                f"cannot write {path} ({error.strerror}); "
                f"the job goes on, but its logs are incomplete; {advice(error)}"
            )

    # The methods below run on the writer's thread, and only the loop's may speak.

    def _write_file(self, path: str, text: str) -> None:
        from oarlock import writing

        try:
            writing.write_file(path, text.encode(), wait_for_reader=False)
        except OSError as error:
            message = f"cannot write {path} ({error.strerror}); {advice(error)}"
            self._loop.soon(partial(self._say, message))

    def _restore_files(self, files: list[LogFile]) -> None:
        folder = None
        for file in files:
            try:
                if os.fstat(file.descriptor).st_nlink == 0:
                    _restore(file)
                    folder = os.path.dirname(file.path)
            except OSError as error:
                self._loop.soon(partial(self._warn, file.path, error))
        if folder is not None:
            message = f"logs in {folder} were deleted while the job ran, and have been restored"
            self._loop.soon(partial(self._say, message))


def _open_logs(spec: Spec, ranks: Iterable[int], truncate: bool) -> dict[int, LogFile]:
    if not spec.log_dir:
        return {}
    files = {}
    with _blaming_log_dir():
        for rank in ranks:
            path = os.path.join(spec.log_dir, _file_name(rank))
            files[rank] = LogFile(path, _open(path, truncate))
    return files


def _open(path: str, truncate: bool = False) -> int:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    # Opening a FIFO that nobody reads would otherwise wait for ever.
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK
    if truncate:
        flags |= os.O_TRUNC
    return os.open(path, flags, 0o666)


def _write_separator(file: LogFile, command: Sequence[str]) -> None:
    """Mark where this job begins, if an earlier one has left something in the log."""
    words = shlex.join(command).replace("\n", "\\n").replace("\r", "\\r")
    now = time.strftime("%Y-%m-%d %H:%M:%S %z")
    line = f"--- oarlock: new job at {now}: {words} ---\n".encode(errors="backslashreplace")
    with contextlib.suppress(OSError):  # If the disk is full, the first line of output will say so.
        if not os.fstat(file.descriptor).st_size:
            return
        if not _ends_with_newline(file.path):
            line = b"\n" + line
        os.write(file.descriptor, line)


def _ends_with_newline(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read(1) == b"\n"
    return True


def _restore(file: LogFile) -> None:
    """Copy a deleted log, which is still open, to its path, and go on writing there."""
    with open(linux.reopen(file.descriptor), "rb") as old, open(_open(file.path), "ab") as new:
        shutil.copyfileobj(old, new)
        os.dup2(new.fileno(), file.descriptor, inheritable=False)


@contextlib.contextmanager
def _blaming_log_dir() -> Iterator[None]:
    """Turn an OSError into an error that tells the user to choose another folder."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # No other folder would help.
            raise limits.explain(error) or error from None
        raise SettingError(
            f"cannot write logs to {error.filename} ({error.strerror})",
            "give --log-dir a folder that you can write to",
            option="log-dir",
        ) from None


def _file_name(rank: int) -> str:
    rank_id = RankId.from_number(rank)
    if rank_id.is_server:
        return f"serverlog.{rank_id.index}"
    return f"workerlog.{rank_id.index}"
