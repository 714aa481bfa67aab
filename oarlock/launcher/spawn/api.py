"""spawn(), which starts the same keeper and agent as `oarlock launch` does, to run a function."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from oarlock import interrupts, limits, linux, paths
from oarlock.env.spec import Spec
from oarlock.errors import Error, UsageError
from oarlock.launcher.spawn import pickling, preparation
from oarlock.launcher.spawn.job import Job
from oarlock.launcher.spawn.options import as_flags, with_keywords
from oarlock.launcher.spawn.session import Session

T = TypeVar("T")

# This holds the jobs whose end nobody has seen yet, and says whether each is a daemon.
_unfinished: dict[Job[Any], bool] = {}


def spawn(
    func: Callable[..., T],
    args: Iterable[Any] = (),
    nprocs: int = -1,
    join: bool = True,
    daemon: bool = False,
    *,
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Job[T]:
    """Run `func(*args, **kwargs)` on `nprocs` ranks: by default one per accelerator, else 1.

    With `join`, wait for them, and raise RankFailed if one fails. Without it, a job that is still
    running when Python exits is waited for, or stopped if it is a `daemon`. `options` are those of
    `oarlock launch`, such as `env`, `max_restarts`, `preload` and `timeout`, and Paddle's.
    """
    if not callable(func):
        raise TypeError(f"spawn() needs a function, not {type(func).__name__}; pass it uncalled")
    if isinstance(args, str | bytes | dict) or not isinstance(args, Iterable):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}; write args=(value,)")
    if kwargs is None:
        kwargs = {}
    if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
        raise TypeError('kwargs must map names to values; write kwargs={"name": value}')
    print_config = options.pop("print_config", False)
    flags = list(as_flags(nprocs, options))
    job: Job[T] | None = None
    try:
        settings = _check_flags(flags)
        spec = settings.spec
        if print_config:
            print_settings(spec)
        call = pickling.Call(func, tuple(args), dict(kwargs))
        title = f"spawn({getattr(func, '__qualname__', type(func).__name__)})"
        launch, originals = preparation.prepare(settings, call, title)
        if launch.server:
            # Our exit hook must run before multiprocessing's, which removes what the ranks share.
            with interrupts.deferred:
                atexit.unregister(_finish_all)
                atexit.register(_finish_all)
        session = Session(settings.size, is_local=not spec.cluster)
        session.in_background = not join
        job = Job(session, spec.job_id, originals, spec.max_restarts)
        _unfinished[job] = daemon
        session.start(launch)
        del launch, call  # The pickles, which may be large, are not needed while the job runs.
        job._wait(lambda: session.attempt >= 0)
        if join or session.error:
            job.join()
        _forget_ended_jobs()
        return job
    except BaseException as error:
        if job:
            job._reported = True
            job.terminate()  # The caller gets no job with which to do that.
            _forget_ended_jobs()
        if isinstance(error, Error | UsageError) or interrupts.is_interrupt(error):
            raise
        if cause := limits.explain(error):
            raise cause from error
        paths.blame_shadowing_file(error)
        raise


def _check_flags(flags: list[tuple[str, str]]) -> preparation.Settings:
    try:
        return preparation.check_flags(flags)
    except UsageError as error:
        raise with_keywords(error) from None


def _forget_ended_jobs() -> None:
    """A job that has failed unseen stays, so that its failure is reported when Python exits."""
    for job in list(_unfinished):
        has_failed = job._failure() or job._session.error
        if job._session.ended and (job._reported or not has_failed):
            _unfinished.pop(job, None)


def print_settings(spec: Spec) -> None:
    """Print what Paddle's spawn prints for print_config=True."""
    host = spec.host
    settings = {
        "nprocs": host.nprocs,
        "device": host.inventory.kind.name,
        "devices": ",".join(device.label for device in host.inventory.devices),
        "backend": host.inventory.kind.backend,
        "ips": host.address,
        "job_id": spec.job_id,
    }
    print(*(f"{name}: {value}" for name, value in sorted(settings.items())), sep="\n")


@atexit.register
def _finish_all() -> None:
    """Wait for the jobs that still run, stop the daemons, and exit with an error if one failed."""
    for job, daemon in list(_unfinished.items()):
        try:
            if daemon or job._session.in_notebook:  # A kernel that is shut down cannot wait.
                job.terminate()
            if not job._reported:
                job.join()
        except (Error, UsageError) as error:
            linux.override_exit_code(getattr(error, "exit_code", 1))
            with contextlib.suppress(OSError, ValueError):  # The stream may be closed or full.
                print(f"oarlock: {error}", file=sys.stderr)


def _disown_all() -> None:
    """A forked child has no part in its parent's jobs."""
    for job in _unfinished:
        job._session.release()
    _unfinished.clear()


os.register_at_fork(after_in_child=_disown_all)
