"""The files under --log-dir."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from oarlock import linux
from oarlock.env.plan import numbering
from oarlock.env.rank_id import RankId
from oarlock.env.spec import Spec
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.output.writer import Writer

OUTCOME = "outcome.json"


class LogFile(NamedTuple):
    path: str
    descriptor: int


def prepare_logs(spec: Spec) -> dict[int, LogFile]:
    """Early, so that a bad folder starts nothing. On several hosts the ranks are not known yet."""
    if not spec.log_dir:
        return {}
    with _explained():
        os.makedirs(spec.log_dir, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # an earlier job's would pass for this one's
            os.unlink(os.path.join(spec.log_dir, OUTCOME))
    return {} if spec.cluster else _open(spec, numbering([spec.host])[0], spec.log_overwrite)


def _open(spec: Spec, ranks: Iterable[int], empty: bool) -> dict[int, LogFile]:
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_TRUNC if empty else 0)
    paths = {rank: os.path.join(spec.log_dir, _name(rank)) for rank in ranks if spec.log_dir}
    with _explained():
        return {rank: LogFile(path, os.open(path, flags, 0o666)) for rank, path in paths.items()}


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(
            f"cannot write logs to {error.filename} ({error.strerror}); "
            "give --log-dir a folder that you can write to"
        ) from None


def _name(rank: int) -> str:
    id = RankId.from_number(rank)
    if id.is_server:
        return f"serverlog.{id.index}"
    return f"workerlog.{id.index}"


class Logs:
    def __init__(self, loop: Loop, files: dict[int, LogFile], say: Callable[[str], None]) -> None:
        self.writer = Writer(loop, self._on_error)
        self._loop = loop
        self._files = files
        self._say = say
        self._warned = False

    def begin(self, spec: Spec, ranks: Iterable[int], attempt: int) -> None:
        """Raises ValueError."""
        self._files |= _open(
            spec, set(ranks) - self._files.keys(), spec.log_overwrite and not attempt
        )
        for rank in ranks if attempt else ():
            self.write(rank, b"--- oarlock: attempt %d ---\n" % attempt)

    def path(self, rank: int) -> str | None:
        return self._files[rank].path if rank in self._files else None

    def write(self, rank: int, data: bytes) -> None:
        if rank in self._files:
            self.writer.write(self._files[rank].descriptor, data)

    def write_outcome(self, folder: str, text: str) -> None:
        self.writer.submit(partial(self._replace, os.path.join(folder, OUTCOME), text))

    def _replace(self, path: str, text: str) -> None:
        try:
            linux.replace_file(path, text.encode())
        except OSError as error:
            self._loop.soon(partial(self._say, f"cannot write {path} ({error.strerror})"))

    def _on_error(self, descriptor: int, error: OSError) -> None:
        if not self._warned:  # a full disk fails every rank's log
            self._warned = True
            path = next(file.path for file in self._files.values() if file.descriptor == descriptor)
            self._say(
                f"cannot write {path} ({error.strerror}); the job goes on, "
                "but its logs are incomplete"
            )
