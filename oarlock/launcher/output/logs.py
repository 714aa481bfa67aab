"""The files under --log-dir."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from oarlock.env.plan import numbering
from oarlock.env.spec import Spec
from oarlock.launcher.loop import Loop
from oarlock.launcher.output.writer import Writer
from oarlock.text import FIRST_SERVER

OUTCOME = "outcome.json"


class LogFile(NamedTuple):
    path: str
    descriptor: int


def open_logs(spec: Spec) -> dict[int, LogFile]:
    """One file for each rank, or none. They are opened early, so a bad folder starts nothing."""
    if not spec.log_dir:
        return {}
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_TRUNC if spec.log_overwrite else 0)
    paths = {n: os.path.join(spec.log_dir, _name(n)) for n in numbering([spec.host])[0]}
    try:
        os.makedirs(spec.log_dir, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # an earlier job's would pass for this one's
            os.unlink(os.path.join(spec.log_dir, OUTCOME))
        return {n: LogFile(path, os.open(path, flags, 0o666)) for n, path in paths.items()}
    except OSError as error:
        raise ValueError(
            f"cannot write logs to {error.filename} ({error.strerror}); "
            "give --log-dir a folder that you can write to"
        ) from None


def _name(rank: int) -> str:
    return f"workerlog.{rank}" if rank < FIRST_SERVER else f"serverlog.{rank - FIRST_SERVER}"


class Logs:
    def __init__(self, loop: Loop, files: dict[int, LogFile], say: Callable[[str], None]) -> None:
        self.writer = Writer(loop, self._on_error)
        self._loop = loop
        self._files = files
        self._say = say
        self._warned = False

    def path(self, rank: int) -> str | None:
        return self._files[rank].path if self._files else None

    def write(self, rank: int, data: bytes) -> None:
        if self._files:
            self.writer.write(self._files[rank].descriptor, data)

    def write_outcome(self, folder: str, text: str) -> None:
        self.writer.submit(partial(self._replace, os.path.join(folder, OUTCOME), text))

    def _replace(self, path: str, text: str) -> None:
        draft = f"{path}.{os.getpid()}"
        try:
            with open(draft, "w") as file:
                file.write(text)
            os.replace(draft, path)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            self._loop.soon(partial(self._say, f"cannot write {path} ({error.strerror})"))

    def _on_error(self, descriptor: int, error: OSError) -> None:
        if not self._warned:  # a full disk fails every rank's log
            self._warned = True
            path = next(file.path for file in self._files.values() if file.descriptor == descriptor)
            self._say(
                f"cannot write {path} ({error.strerror}); the job goes on, "
                "but its logs are incomplete"
            )
