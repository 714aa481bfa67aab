"""Runs a dataset's pipe command on its files, several at once, and collects the samples.

A *reader* is one run of the command, with one file as its input. Each of a few threads runs the
readers for its share of the files, one after another, and parses what they print into *chunks* of
records. The consumer takes a chunk from each thread in turn, so the order of the samples does not
depend on which reader is quicker.
"""

import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

from oarlock import interrupts, linux
from oarlock.errors import Error
from oarlock.fleet.data import slots
from oarlock.fleet.data.generators import READER_VARIABLE

_CHUNK_LINES = 1024
# The threads together read this far ahead, which lets training go on while new readers start.
_BYTES_AHEAD = 8 << 20
_PIPE_BUFFER = 1 << 18
_QUOTED_LINES = 12  # The error for a failed reader quotes this much of its stderr.


class Source(NamedTuple):
    """Says how a file becomes samples."""

    command: str
    slots: Sequence[slots.Slot]
    environ: Mapping[str, str]


class _Reader:
    """The processes of one pipe command, which form a process group."""

    def __init__(self, source: Source, path: str) -> None:
        self._source = source
        self._path = path
        self._killing = threading.Lock()
        self._is_killed = False
        self._last_errors: deque[str] = deque(maxlen=_QUOTED_LINES)
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            self._output, output = _pipe(ours, theirs)
            lifeline, _ = _pipe(theirs, ours)
            self._process = subprocess.Popen(
                _shell_words(source.command, path),
                stdin=theirs.enter_context(open(path, "rb")),
                stdout=output,
                stderr=subprocess.PIPE,
                env={**source.environ, READER_VARIABLE: f"{_inode(output)}:{path}"},
                pass_fds=[lifeline.fileno()],
                start_new_session=True,
            )
            # This ends the reader even if the trainer is killed, and has no launcher to clean up.
            linux.kill_group_on_hangup(lifeline.fileno(), self._process.pid)
            ours.enter_context(open(os.dup(lifeline.fileno()), "rb"))
            self._files = ours.pop_all()
        self._forwarder = threading.Thread(target=self._forward_errors, daemon=True)
        self._forwarder.start()

    def chunks(self) -> Iterator[Any]:
        """Yield the samples, or raise Error if the command fails or prints a malformed line."""
        for lines_before in itertools.count(0, _CHUNK_LINES):
            lines = list(itertools.islice(self._output, _CHUNK_LINES))
            is_last = len(lines) < _CHUNK_LINES or not lines[-1].endswith(b"\n")
            if is_last:  # The exit comes first, because a reader that dies may leave half a line.
                self._check_exit()
            try:
                yield slots.parse(lines, self._source.slots)
            except slots.MalformedLine as error:
                where = self._locate(lines[error.index], lines_before + error.index + 1)
                raise Error(f"{where}: {error}") from None
            if is_last:
                return

    def kill(self) -> None:
        """End all of the command's processes. Any thread may call this."""
        with self._killing:
            if not self._is_killed:  # Afterwards the process is reaped, and its id may be reused.
                self._is_killed = True
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._files.close()
        # A process that has left the group could keep stderr open for ever.
        self._forwarder.join(timeout=5)

    def _check_exit(self) -> None:
        with contextlib.suppress(ChildProcessError):  # The script may be ignoring SIGCHLD.
            os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
        self.close()
        code = self._process.returncode
        if code == 0:
            return
        ending = f"exited with code {code}"
        if code < 0:
            ending = f"was killed by signal {-code}"
        message = f"the pipe command {ending} on {self._path}"
        if self._last_errors:
            message += f": {self._last_errors[-1]}"
        message += f"\nThe command was: {self._source.command}"
        if self._path.endswith(".gz"):
            message += "\nThe file is unpacked for the command, because its name ends in .gz."
        if len(self._last_errors) > 1:
            message += "\nIts stderr ended with:\n  " + "\n  ".join(self._last_errors)
        raise Error(message)

    def _locate(self, line: bytes, number: int) -> str:
        """Say where a line of the command's output has come from, as exactly as is known."""
        if self._source.command == "cat":
            return f"{self._path}, line {number}"
        origin = re.search(rf"{slots.ORIGIN_MARK}([0-9-]+)$", line.decode(errors="replace"))
        if origin:
            return f"{self._path}, line {origin[1]}"
        return f"{self._path}, line {number} of the pipe command's output"

    def _forward_errors(self) -> None:
        assert self._process.stderr
        with self._process.stderr as errors:
            for line in errors:
                text = line.decode(errors="replace").rstrip()
                if text:
                    self._last_errors.append(text)
                with contextlib.suppress(OSError, ValueError):  # Our own stderr may be closed.
                    sys.stderr.write(f"{text}\n")


def _pipe(reading: contextlib.ExitStack, writing: contextlib.ExitStack) -> tuple[Any, Any]:
    """Return the two ends of a new pipe, each of which closes with the given stack."""
    read_end, write_end = os.pipe()
    return (
        reading.enter_context(open(read_end, "rb", _PIPE_BUFFER)),
        writing.enter_context(open(write_end, "wb")),
    )


def _inode(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_ino


def _shell_words(command: str, path: str) -> list[str]:
    if path.endswith(".gz"):
        # Code 141 is for SIGPIPE, which only means that the command has read enough, as head does.
        command = f"{{ gzip -dc || [ $? = 141 ]; }} | {{ {command}\n}}"
    bash = shutil.which("bash")
    if bash is None:
        return ["/bin/sh", "-c", command]
    # Without pipefail, a failure early in a pipeline would look like the end of the file.
    return [bash, "-o", "pipefail", "-c", command]


class _Share:
    """One thread's files, and the chunks that it has read ahead."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths
        self.chunks: deque[Any] = deque()
        self.reader: _Reader | None = None
        self.is_finished = False


class Readers:
    """Reads files in the background from the moment that it is made. Call `close` in the end.

    With `unlimited`, it reads everything without waiting for the consumer.
    """

    def __init__(
        self, source: Source, paths: Sequence[str], count: int, *, unlimited: bool = False
    ) -> None:
        self._source = source
        self._is_unlimited = unlimited
        self._shares = [_Share(paths[first::count]) for first in range(min(count, len(paths)))]
        self._changed = threading.Condition()  # This guards the shares and the next two.
        self._error: Exception | None = None
        self._is_closed = False
        self._threads = [
            threading.Thread(target=self._read, args=[share], name="oarlock-reader", daemon=True)
            for share in self._shares
        ]
        for thread in self._threads:
            thread.start()

    def chunks(self) -> Iterator[Any]:
        """Yield all chunks. The first error of any reader is raised as soon as it is known."""
        turns = deque(self._shares)
        while turns:
            share = turns.popleft()
            chunk = self._take(share)
            if chunk is not None:
                turns.append(share)
                yield chunk

    @interrupts.defer
    def close(self) -> None:
        """End the readers that are still running."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            for share in self._shares:
                if share.reader is not None:
                    share.reader.kill()
        for thread in self._threads:
            thread.join(timeout=5)  # A file system may hang, and must not hold up an interrupt.

    def _take(self, share: _Share) -> Any:
        """Return a thread's next chunk, or None if it has no more."""
        while True:
            with interrupts.deferred, self._changed:
                if self._error is not None:
                    raise self._error
                if share.chunks:
                    self._changed.notify_all()
                    return share.chunks.popleft()
                if share.is_finished:
                    return None
                self._changed.wait(interrupts.DELIVERY_INTERVAL)

    def _read(self, share: _Share) -> None:
        try:
            for path in share.paths:
                if not self._is_closed:
                    self._read_file(share, path)
        except Exception as error:
            with self._changed:
                self._error = self._error or error
        finally:
            with self._changed:
                share.is_finished = True
                self._changed.notify_all()

    def _read_file(self, share: _Share, path: str) -> None:
        with contextlib.closing(_Reader(self._source, path)) as reader:
            with self._changed:
                share.reader = reader
                if self._is_closed:
                    return
            for chunk in reader.chunks():
                with self._changed:
                    share.chunks.append(chunk)
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._is_closed or self._has_room(share))
                    if self._is_closed:
                        return

    def _has_room(self, share: _Share) -> bool:
        ahead = sum(chunk.nbytes for chunk in share.chunks)
        return self._is_unlimited or ahead < _BYTES_AHEAD / len(self._shares)
