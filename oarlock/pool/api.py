"""Pool, which starts the same keeper and agent as spawn() does, and keeps their ranks for calls."""

import _thread
import atexit
import concurrent.futures
import hashlib
import operator
import os
import signal
import textwrap
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

from oarlock import interrupts, limits
from oarlock.env.rank_id import name_ranks
from oarlock.errors import Error, UsageError
from oarlock.launcher.spawn import job_table, pickling, preparation
from oarlock.launcher.spawn.options import as_flags, with_keywords
from oarlock.launcher.spawn.reducers import Unsendable
from oarlock.pool import variables
from oarlock.pool.calls import Call
from oarlock.pool.job import PoolJob
from oarlock.text import counted, printable

P = ParamSpec("P")
T = TypeVar("T")

Flags = list[tuple[str, str]]

_jobs: weakref.WeakSet[PoolJob] = weakref.WeakSet()  # A job's own threads keep it until it ends.


class Ranks:
    """Some ranks of a pool, or all. Each list of results is in the order of `ranks`."""

    ranks: tuple[int, ...]

    def __init__(self, pool: "Pool", ranks: tuple[int, ...]) -> None:
        self._owner = pool
        self.ranks = ranks

    @property
    def _pool(self) -> "Pool":
        return self._owner

    @overload
    def run(
        self, func: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[T]: ...
    @overload
    def run(self, func: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]: ...
    def run(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Run `func(*args, **kwargs)` on each rank, and return the results.

        If a rank raises or dies, the others are stopped, and this raises RankFailed.
        """
        return self._run(_checked(func, args, kwargs))

    @overload
    def submit(
        self, func: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[list[T]]: ...
    @overload
    def submit(
        self, func: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[list[T]]: ...
    def submit(
        self, func: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> concurrent.futures.Future[list[Any]]:
        """Begin what `run` does, and return a Future. The pool is busy until that is done."""
        call = self._pool._prepare(_checked(func, args, kwargs), self.ranks, None)
        future = _Future(self._pool, call)
        self._pool._begin(call, is_awaited=False)
        return future

    def execute(self, source: str) -> None:
        """Run Python source in each rank's lasting namespace. It may be indented as a whole."""
        if not isinstance(source, str):
            raise TypeError(f"execute() needs text, not {type(source).__name__}; try run()")
        if source.lstrip("\n").startswith((" ", "\t")):
            source = textwrap.dedent(source)
        digest = hashlib.blake2b(source.encode(errors="replace"), digest_size=4).hexdigest()
        filename = f"<source {digest}>"
        call = pickling.Call(variables.execute, (source, filename), {})
        self._run(call, {filename: (source + "\n").splitlines(keepends=True)})

    def push(self, /, **values: Any) -> None:
        """Set variables in each rank's lasting namespace."""
        self._run(pickling.Call(variables.push, (), values))

    def pull(self, name: str) -> list[Any]:
        """Return each rank's value of a variable in its lasting namespace."""
        if not isinstance(name, str):
            raise TypeError(f"pull() needs a variable's name, not {type(name).__name__}")
        return self._run(pickling.Call(variables.pull, (name,), {}))

    def __repr__(self) -> str:
        return f"<{name_ranks(self.ranks)} of a pool of {self._pool.size}>"

    def _run(self, work: pickling.Call, sources: dict[str, list[str]] | None = None) -> list[Any]:
        """`sources` has the lines of code that the call will compile, by their file's name."""
        call = self._pool._prepare(work, self.ranks, sources)
        call.wait(begin=lambda: self._pool._begin(call, is_awaited=True))
        return call.take_results()


class Pool(Ranks):
    """Ranks that live from one call to the next: by default one per accelerator, else 1.

    `options` are those of spawn(). As a context manager, the pool is closed with its block.
    """

    _changing: "threading.RLock"  # This is held to begin a call, to restart and to close.

    def __init__(self, nprocs: int = -1, **options: Any) -> None:
        try:
            self._open(list(as_flags(nprocs, options, "Pool()")))
        except UsageError as error:
            raise with_keywords(error, "Pool()") from None

    @classmethod
    def _from_flags(cls, flags: Flags) -> "Pool":
        pool = cls.__new__(cls)
        pool._open(flags)
        return pool

    @property
    def _pool(self) -> "Pool":
        return self  # An attribute would make a cycle, and a dropped pool would not end at once.

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def job_id(self) -> str:
        return self._job.settings.spec.job_id

    @property
    def busy(self) -> bool:
        """Whether a call is running."""
        call = self._call()
        return call is not None and not call.is_done

    @property
    def closed(self) -> bool:
        return self._is_closed

    def on(self, ranks: int | Iterable[int]) -> Ranks:
        """Choose ranks for a call, as in `pool.on(0).pull("model")` or `pool.on([0, 2]).run(f)`."""
        return Ranks(self, _checked_ranks(ranks, self.size))

    def interrupt(self) -> None:
        """Do to the running call, if any, what Ctrl-C does while one waits for it."""
        if call := self._call():
            call.interrupt()

    def restart(self) -> None:
        """Stop any call, and start new ranks with the same options. All variables are lost."""
        with self._changing:
            self._check_open()
            self._end_job()
            self._start_job()

    def close(self) -> None:
        """Stop any call, and return when the ranks are gone. Closing again does nothing."""
        if os.getpid() == self._pid:
            with self._changing:
                self._is_closed = True
                self._end_job()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        """Wait for a submitted call first, unless the block has raised."""
        try:
            if not error and os.getpid() == self._pid and (call := self._call()):
                call.wait()
        finally:
            self.close()

    def __reduce__(self) -> Any:
        raise Unsendable("a pool works only in its own process", "leave it out")

    def __repr__(self) -> str:
        return job_table.as_text(self._table())

    def _repr_html_(self) -> str:
        return job_table.as_html(self._table(), None)

    def _open(self, flags: Flags) -> None:
        self._flags = flags
        self._pid = os.getpid()
        self._is_closed = False
        self._changing = threading.RLock()
        # A call is kept by its thread for as long as it runs, and its results by nobody here.
        self._call: Callable[[], Call | None] = lambda: None
        self._start_job()

    def _start_job(self) -> None:
        job = PoolJob(preparation.check_flags(self._flags))
        try:
            with interrupts.deferred, limits.explained():
                self._job = job
                self.ranks = tuple(range(job.size))
                job.start()
                _jobs.add(job)
                self._finalizer = weakref.finalize(self, _end_dropped, job, self._pid)
                self._finalizer.atexit = False
            job.wait(lambda: job.is_ready)
            if job.session.ended:
                raise job.why_ended()
        except BaseException:
            _end(job, gently=False)
            raise

    def _end_job(self) -> None:
        self._finalizer.detach()
        _end(self._job, gently=not self.busy)
        if call := self._call():
            call.wait()

    def _check_open(self) -> None:
        if os.getpid() != self._pid:
            raise Error("a forked child cannot use its parent's pool; make a Pool of its own")
        if self._is_closed:
            raise Error("the pool is closed; make a new Pool")

    def _check_free(self) -> None:
        self._check_open()
        if self.busy:
            raise Error(
                "the pool is busy with an earlier call; wait for that call's result, "
                "or stop it with the pool's interrupt()"
            )

    def _prepare(
        self, work: pickling.Call, ranks: Sequence[int], sources: dict[str, list[str]] | None
    ) -> Call:
        self._check_free()  # This comes before the pickling, which may take long.
        job = self._job
        return Call(job, job.packer.pack(work, sources), ranks)

    def _begin(self, call: Call, *, is_awaited: bool) -> None:
        with interrupts.deferred:
            with self._changing:
                self._check_free()
                self._call = weakref.ref(call)
            call.start(is_awaited=is_awaited)

    def _table(self) -> job_table.Table:
        job = self._job
        if self._is_closed:
            status = "closed"
        elif job.session.ended:
            status = "ended"
        elif self.busy:
            status = "busy"
        else:
            status = "idle"
        rows = []
        for rank, link in sorted(job.links.items()):
            if not job.session.ended:
                rows.append((str(rank), str(link.place.pid), link.place.host, link.state))
        title = f"pool {printable(self.job_id)} of {counted(self.size, 'rank')}: {status}"
        return job_table.Table(title, rows, ("rank", "pid", "host", "state"))


class _Future(concurrent.futures.Future[list[Any]]):
    """While a thread waits for it, that thread prints the ranks' output and passes on Ctrl-C."""

    def __init__(self, pool: Pool, call: Call) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._running: tuple[Pool, Call] | None = pool, call  # This keeps the pool open.
        self._job = pool._job
        self._report = ""
        call.on_done = self._complete

    def result(self, timeout: float | None = None) -> list[Any]:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if running := self._running:
            if not running[1].wait(timeout):
                raise concurrent.futures.TimeoutError
        else:
            self._job.wait(lambda: True)
        error = super().exception()
        if self._job.unseen_failure is self._report:
            self._job.unseen_failure = ""
        return error

    def _complete(self, call: Call) -> None:
        self._report = call.report
        try:
            results = call.take_results()
        except BaseException as error:  # Even unpickling a result may call `exit`.
            self.set_exception(error)
        else:
            self.set_result(results)
        self._running = None


def _checked(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> pickling.Call:
    if isinstance(func, str):
        raise TypeError("a function is needed here, not text; give source code to execute()")
    if not callable(func):
        raise TypeError(f"a function is needed here, not {type(func).__name__}; pass it uncalled")
    return pickling.Call(func, args, kwargs)


def _checked_ranks(chosen: Any, size: int) -> tuple[int, ...]:
    has = f"the pool has {name_ranks(range(size))}"
    items = [chosen]
    if isinstance(chosen, Iterable) and not isinstance(chosen, str | bytes):
        items = list(chosen)
    if any(isinstance(item, bool) or not hasattr(item, "__index__") for item in items):
        raise TypeError(f"ranks are given as a number or a list of numbers, not as {chosen!r:.80}")
    ranks = tuple(map(operator.index, items))
    if not ranks:
        raise ValueError(f"the list of ranks is empty; {has}")
    for position, rank in enumerate(ranks):
        if not 0 <= rank < size:
            raise ValueError(f"there is no rank {rank}; {has}")
        if rank in ranks[:position]:
            raise ValueError(f"rank {rank} is listed twice")
    return ranks


def _end(job: PoolJob, *, gently: bool) -> None:
    """End a job, and wait until its ranks are gone. An interrupt kills them."""
    try:
        job.tell_of_unseen_failure()
        job.end(gently=gently)
        if not job.wait(lambda: False, job.settings.spec.grace):
            job.end(gently=False)  # A rank's threads or exit hooks keep it alive.
            job.wait(lambda: False)
    except KeyboardInterrupt:
        job.session.stop(signal.SIGKILL)
        job.wait(lambda: False)
        raise


def _end_dropped(job: PoolJob, pid: int) -> None:
    """The collector may run this on any thread, even one that holds a lock of the job's."""
    if os.getpid() == pid:
        _thread.start_new_thread(_end, (job,), {"gently": True})


@atexit.register
def _end_all() -> None:
    for job in list(_jobs):
        is_busy = any(link.state == "running" for link in job.links.values())
        if is_busy:
            job.tell_user("stopping a submitted call, as Python exits; result() would have waited")
        _end(job, gently=not is_busy)


def _disown_all() -> None:
    for job in _jobs:
        job.disown()
    _jobs.clear()


os.register_at_fork(after_in_child=_disown_all)
