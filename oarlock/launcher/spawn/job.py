"""What spawn() returns."""

import contextlib
import html
import io
import os
import pickle
import reprlib
import signal
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from oarlock.errors import Error, JobTimeout, RankFailed
from oarlock.launcher.failure import report
from oarlock.launcher.failure.outcome import HANGS, Failure
from oarlock.launcher.spawn import pickling
from oarlock.launcher.spawn.session import Session
from oarlock.launcher.spawn.worker import RAISED, RETURNED

T = TypeVar("T")


class Job(Generic[T]):
    """A function running on several ranks. As a context manager, it ends with its block."""

    def __init__(
        self, session: Session, job_id: str, definitions: Sequence[Any], restarts: int
    ) -> None:
        self.job_id = job_id
        self._session = session
        self._definitions = definitions
        self._restarts = restarts
        self._terminated = False
        self._reported = False
        self._values: dict[tuple[int, str], Any] = {}
        self._taken: set[tuple[int, str]] = set()  # from the queues
        self._unpacking = threading.Lock()

    @property
    def results(self) -> list[T]:
        """What the function returned, by rank. Waits for the job, and raises as `join` does."""
        self.join()
        return [self._result(rank) for rank in self._ranks]

    @property
    def processes(self) -> list["Process"]:
        return [Process(self, rank) for rank in self._ranks]

    @property
    def return_queues(self) -> list["Queue"]:
        """As in Paddle: each holds its rank's result, once there is one."""
        return [Queue(self, rank, RETURNED) for rank in self._ranks]

    @property
    def error_queues(self) -> list["Queue"]:
        """As in Paddle: the culprit's holds its traceback."""
        return [Queue(self, rank, RAISED) for rank in self._ranks]

    def join(self, timeout: float | None = None) -> bool:
        """Wait for the job, and raise if it fails. False if `timeout` seconds pass first."""
        if not self._wait(lambda: False, timeout):
            return False
        self._reported = True
        outcome = self._session.outcome
        if failure := self._failure():
            kind = JobTimeout if failure.kind in HANGS else RankFailed
            error = kind(report.render_for_exception(failure))
            error.rank, error.exit_code = failure.rank, failure.exit_code
            raise error from self._cause(failure)
        if not self._terminated and (not outcome or outcome["exit_code"]):
            name = (
                signal.Signals(outcome["exit_code"] - 128).name
                if outcome
                else "the death of its agent"
            )
            raise Error(f"job {self.job_id} was stopped by {name}")
        return True

    def terminate(self) -> None:
        """Send SIGTERM, and SIGKILL after the grace period. Returns when the ranks are gone."""
        self._terminated = True
        self._session.order(signal.SIGTERM)
        self._wait(lambda: False)

    def __enter__(self) -> "Job[T]":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error:
            self.terminate()
        elif not self._reported:
            self.join()

    def __repr__(self) -> str:
        title, rows = self._table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            [title, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
        )

    def _repr_html_(self) -> str:
        title, (header, *rows) = self._table()
        lines = (
            "".join(f"<{tag} style='text-align:left'>{html.escape(cell)}</{tag}>" for cell in row)
            for tag, row in [("th", header), *(("td", row) for row in rows)]
        )
        body = "".join(f"<tr>{line}</tr>" for line in lines)
        return f"<table><caption>{html.escape(title)}</caption>{body}</table>"

    @property
    def _ranks(self) -> range:
        return range(len(self._session.pids))

    def _wait(self, done: Callable[[], object], timeout: float | None = None) -> bool:
        """An interrupt here is meant for the ranks too: the first stops them, a second kills."""
        try:
            return self._session.wait(done, timeout)
        except KeyboardInterrupt:
            self._terminated = True
            self._session.order(signal.SIGINT)
            try:
                self._session.wait(lambda: False)
            except KeyboardInterrupt:
                self._session.order(signal.SIGKILL)
                self._session.wait(lambda: False)
            raise

    def _failure(self) -> Failure | None:
        outcome = self._session.outcome
        return Failure(**outcome["failure"]) if outcome and outcome["failure"] else None

    def _has_returned(self, rank: int) -> bool:
        """For good: no restart can still take it back."""
        session = self._session
        final = session.ended or session.attempt == self._restarts
        return (
            final
            and session.returncodes[rank] == 0
            and not (self._terminated and not self._delivered(rank))
        )

    def _delivered(self, rank: int) -> bool:
        return bool(self._session.deliveries[rank]) or (rank, RETURNED) in self._values

    def _result(self, rank: int) -> Any:
        if not self._has_returned(rank):
            raise Error(f"rank {rank} was stopped before it returned")
        try:
            return self._unpack(rank, RETURNED)
        except Exception as error:
            raise Error(
                f"what rank {rank} returned cannot be unpickled here ({error!r})"
            ) from error

    def _cause(self, failure: Failure) -> BaseException | None:
        with contextlib.suppress(Exception):  # its text is in the message anyway
            if failure.rank is not None and (described := self._unpack(failure.rank, RAISED)):
                return pickling.rebuild_error(described[0], described[1], self._definitions)
        return None

    def _unpack(self, rank: int, kind: str) -> Any:
        """None if the rank left nothing of that kind, as after sys.exit()."""
        with self._unpacking:
            file = io.BytesIO(self._session.deliveries[rank])
            if file.getvalue() and pickle.load(file) == (self._session.attempt, kind):
                self._values[rank, kind] = pickling.receive(file, self._definitions)
                self._session.deliveries[rank] = b""
            return self._values.get((rank, kind))

    def _table(self) -> tuple[str, list[tuple[str, ...]]]:
        self._session.wait(lambda: True)  # prints the output that it holds
        session, failure = self._session, self._failure()
        status = (
            session.outcome["status"]
            if session.outcome
            else "killed"
            if session.ended
            else "running"
        )
        rows: list[tuple[str, ...]] = [("rank", "pid", "state", "result")]
        for rank, pid, code in zip(self._ranks, session.pids, session.returncodes, strict=True):
            state, result = "starting" if pid is None else "running", ""
            if failure and failure.rank == rank:
                state, result = "failed", failure.summary.removeprefix(f"rank {rank} ")
            elif self._has_returned(rank):
                state = "done"
                with contextlib.suppress(Error):
                    result = " ".join(reprlib.repr(self._result(rank)).split())
            elif code is not None or session.ended:
                state = "stopped" if code != 0 else "done"
            rows.append((str(rank), str(pid or ""), state, result))
        return f"job {self.job_id}: {status}", rows


class Process:
    """One rank, with the methods of multiprocessing.Process that make sense for it."""

    def __init__(self, job: Job[Any], rank: int) -> None:
        self.name = f"rank {rank}"
        self._job = job
        self._session = job._session
        self._rank = rank

    @property
    def pid(self) -> int | None:
        self._job._wait(lambda: self._session.pids[self._rank])
        return self._session.pids[self._rank]

    @property
    def exitcode(self) -> int | None:
        return self._session.returncodes[self._rank]

    def is_alive(self) -> bool:
        return self.exitcode is None and not self._session.ended

    def join(self, timeout: float | None = None) -> None:
        self._job._wait(lambda: not self.is_alive(), timeout)

    def terminate(self) -> None:
        """To the job this is a rank's failure; Job.terminate stops all ranks without one."""
        self._send(signal.SIGTERM)

    def kill(self) -> None:
        self._send(signal.SIGKILL)

    def _send(self, number: int) -> None:
        if not self._session.is_local:
            raise Error(f"{self.name} is on another host; stop the whole job with terminate()")
        if (pid := self.pid) and self.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


class Queue:
    """Holds one item at most. Where none can come any more, `get` raises instead of hanging."""

    def __init__(self, job: Job[Any], rank: int, kind: str) -> None:
        self._job = job
        self._rank = rank
        self._kind = kind

    def empty(self) -> bool:
        return not self._is_ready() or (self._rank, self._kind) in self._job._taken

    def get(self) -> Any:
        job = self._job
        job._wait(self._is_ready)
        if self.empty():
            if not self._is_ready() and self._kind == RETURNED:
                job.join()  # raises the reason, if that is a failure
            raise Error(f"this queue of rank {self._rank} is empty, and will stay so")
        job._taken.add((self._rank, self._kind))
        if self._kind == RETURNED:
            return job._result(self._rank)
        failure = job._failure()
        return failure and (failure.detail or failure.summary)

    def _is_ready(self) -> bool:
        if self._kind == RETURNED:
            return self._job._has_returned(self._rank)
        failure = self._job._failure()
        return bool(failure and failure.rank == self._rank)
