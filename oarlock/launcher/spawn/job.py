"""The Job that spawn() returns, and its views of single ranks."""

import contextlib
import io
import os
import pickle
import reprlib
import signal
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from oarlock import interrupts, limits
from oarlock.errors import Error, JobTimeout, RankFailed
from oarlock.launcher.failure import report
from oarlock.launcher.failure.outcome import HANGS, Failure
from oarlock.launcher.spawn import job_table, pickling
from oarlock.launcher.spawn.options import with_keywords
from oarlock.launcher.spawn.session import LaunchRefused, Session
from oarlock.launcher.spawn.worker import RAISED, RETURNED
from oarlock.text import printable

T = TypeVar("T")


def error_for(
    failure: Failure, record: str | None, more_facts: dict[str, str] | None = None
) -> RankFailed:
    """Return the exception whose message is the report of this failure."""
    kind = JobTimeout if failure.kind in HANGS else RankFailed
    error = kind(report.render_for_exception(failure, record, more_facts))
    error.rank = failure.rank
    error.exit_code = failure.exit_code
    return error


def unreadable_result(rank: int, error: Exception) -> Exception:
    """Return the error to raise if what a rank has returned cannot be unpickled."""
    if cause := limits.explain(error):
        return cause.within(f"the result of rank {rank} cannot be read")
    return Error(f"what rank {rank} returned cannot be unpickled here ({error!r})")


class Job(Generic[T]):
    """A function running on several ranks. As a context manager, it ends with its block."""

    def __init__(
        self, session: Session, job_id: str, originals: Sequence[Any], max_restarts: int
    ) -> None:
        self.job_id = job_id
        self._session = session
        self._originals = originals
        self._max_restarts = max_restarts
        self._terminated = False  # The caller itself has stopped the job.
        self._reported = False  # The caller has been told how the job ended.
        # Both of these are by rank and by kind, which is RETURNED or RAISED.
        self._values: dict[tuple[int, str], Any] = {}
        self._taken: set[tuple[int, str]] = set()  # A queue has handed these out.
        self._unpacking = threading.RLock()  # A signal handler may ask for a result too.

    @property
    def results(self) -> list[T]:
        """What the function returned, by rank. It waits for the job, and raises like `join`."""
        self.join()
        return [self._result(rank) for rank in self._ranks]

    @property
    def processes(self) -> list["Process"]:
        return [Process(self, rank) for rank in self._ranks]

    @property
    def return_queues(self) -> list["Queue"]:
        """A queue for each rank, as in Paddle, which holds the rank's result once there is one."""
        return [Queue(self, rank, RETURNED) for rank in self._ranks]

    @property
    def error_queues(self) -> list["Queue"]:
        """A queue for each rank, as in Paddle. That of a rank at fault holds its traceback."""
        return [Queue(self, rank, RAISED) for rank in self._ranks]

    def join(self, timeout: float | None = None) -> bool:
        """Wait for the job, and raise if it fails. Return False if `timeout` seconds pass first."""
        if timeout is None:
            self._session.in_background = False
        if not self._wait(lambda: False, timeout):
            return False
        self._reported = True
        if failure := self._failure():
            error = error_for(failure, self._session.recording.key)
            error.job = self
            raise error from self._cause(failure)
        if isinstance(self._session.error, LaunchRefused):
            raise with_keywords(self._session.error)
        if self._session.error:
            raise self._session.error
        outcome = self._session.outcome
        if outcome is None and not self._terminated:
            raise Error(f"job {printable(self.job_id)} was stopped by the death of its agent")
        if outcome and outcome.exit_code and not self._terminated:
            name = signal.Signals(outcome.exit_code - 128).name
            raise Error(f"job {printable(self.job_id)} was stopped by {name}")
        return True

    def terminate(self) -> None:
        """Send SIGTERM, and SIGKILL after the grace period. Return when the ranks are gone."""
        self._terminated = True
        self._session.stop(signal.SIGTERM)
        self._wait(lambda: False)

    def __enter__(self) -> "Job[T]":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt) and self._session.in_notebook:
            self._interrupt()  # In a terminal, the launcher has had the same Ctrl-C.
        elif error:
            self.terminate()
        elif not self._reported:
            self.join()

    def __repr__(self) -> str:
        return job_table.as_text(self._table())

    def _repr_html_(self) -> str:
        return job_table.as_html(self._table(), self._session.recording.folder)

    @property
    def _ranks(self) -> range:
        return range(len(self._session.pids))

    def _wait(self, done: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait, and pass interrupts on to the ranks: the first stops them, and a second kills."""
        try:
            return self._session.wait(done, timeout)
        except KeyboardInterrupt:
            self._interrupt()
            raise

    def _interrupt(self) -> None:
        session = self._session
        self._terminated = True
        try:
            session.output.refuse_prompts()
            session.stop(signal.SIGINT)
            if not session.ended:
                session.output.say("interrupted; another interrupt kills the ranks")
            session.wait(lambda: False)
        except KeyboardInterrupt:
            session.stop(signal.SIGKILL)
            session.output.say("killing the ranks, after a second interrupt")
            session.wait(lambda: False)

    def _failure(self) -> Failure | None:
        if self._session.outcome is None:
            return None
        return self._session.outcome.failure

    def _has_returned(self, rank: int) -> bool:
        """Say whether a rank has returned for good, so that no restart can take its result back."""
        session = self._session
        # A spawned job is never elastic, so each attempt after the first has used up a restart.
        is_last_attempt = session.ended or session.attempt >= self._max_restarts
        if not is_last_attempt or session.returncodes[rank] != 0:
            return False
        if self._terminated:  # A rank may answer SIGTERM by exiting with code 0 and no result.
            return bool(session.pickled_results[rank]) or (rank, RETURNED) in self._values
        return True

    def _result(self, rank: int) -> Any:
        if not self._has_returned(rank):
            raise Error(f"rank {rank} was stopped before it returned")
        try:
            return self._unpack(rank, RETURNED)
        except Exception as error:
            if interrupts.is_interrupt(error):
                raise
            raise unreadable_result(rank, error) from error

    @interrupts.defer
    def _cause(self, failure: Failure) -> BaseException | None:
        with contextlib.suppress(Exception):  # The exception's text is in the message anyway.
            if failure.rank is not None and (described := self._unpack(failure.rank, RAISED)):
                return pickling.rebuild_error(described[0], described[1], self._originals)
        return None

    def _unpack(self, rank: int, kind: str) -> Any:
        """Return what a rank returned or raised, or None if it left neither, as on sys.exit()."""
        with self._unpacking:
            file = io.BytesIO(self._session.pickled_results[rank])
            if file.getvalue() and pickle.load(file) == (self._session.attempt, kind):
                self._values[rank, kind] = pickling.receive(file, self._originals)
                self._session.pickled_results[rank] = b""
            return self._values.get((rank, kind))

    def _table(self) -> job_table.Table:
        session = self._session
        session.wait(lambda: True)  # This prints the output that the session holds.
        if session.outcome:
            status: str = session.outcome.status
        elif session.ended:
            status = "killed"
        else:
            status = "running"
        rows = []
        for rank in self._ranks:
            state, result = self._describe_rank(rank)
            rows.append(job_table.Row(str(rank), str(session.pids[rank] or ""), state, result))
        return job_table.Table(f"job {printable(self.job_id)}: {status}", rows)

    def _describe_rank(self, rank: int) -> tuple[str, str]:
        """Return a rank's state, and a few words on its result."""
        session = self._session
        failure = self._failure()
        if failure and failure.rank == rank:
            return "failed", failure.summary.removeprefix(f"rank {rank} ")
        if self._has_returned(rank):
            with contextlib.suppress(Error):
                return "done", " ".join(reprlib.repr(self._result(rank)).split())
        if session.returncodes[rank] == 0:
            return "done", ""
        if session.returncodes[rank] is not None or session.ended:
            return "stopped", ""
        if session.pids[rank] is None:
            return "starting", ""
        return "running", ""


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
        """Send SIGTERM. The job takes that for a failure, unlike Job.terminate."""
        self._send(signal.SIGTERM)

    def kill(self) -> None:
        self._send(signal.SIGKILL)

    def _send(self, number: int) -> None:
        if not self._session.is_local:
            raise Error(f"{self.name} is on another host; stop the whole job with terminate()")
        pid = self.pid
        if pid and self.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


class Queue:
    """Holds one item at most. If none can come any more, `get` raises instead of hanging."""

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
                job.join()  # If the job has failed, this raises the reason.
            raise Error(f"this queue of rank {self._rank} is empty, and will stay so")
        if self._kind == RETURNED:
            item = job._result(self._rank)
        else:
            failure = job._failure()
            assert failure
            item = failure.detail or failure.summary
        job._taken.add((self._rank, self._kind))
        return item

    def _is_ready(self) -> bool:
        if self._kind == RETURNED:
            return self._job._has_returned(self._rank)
        failure = self._job._failure()
        return bool(failure and failure.rank == self._rank)
