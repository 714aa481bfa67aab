"""spawn(), which starts the same keeper and agent as `oarlock launch` does, to run a function."""

import atexit
import io
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from oarlock import linux
from oarlock.env.spec import Spec, make_spec
from oarlock.errors import Error, SettingError, UsageError
from oarlock.launcher.description import Caller
from oarlock.launcher.spawn import payloads
from oarlock.launcher.spawn.job import Job
from oarlock.launcher.spawn.options import as_flags, with_keywords
from oarlock.launcher.spawn.pickling import Outbound
from oarlock.launcher.spawn.session import Session, rank_environment

T = TypeVar("T")

# This holds the jobs whose end nobody has seen yet, and says whether each is a daemon.
_unfinished: dict[Job[Any], bool] = {}


def spawn(
    func: Callable[..., T],
    args: Iterable[Any] = (),
    nprocs: int = -1,
    join: bool = True,
    daemon: bool = False,
    **options: Any,
) -> Job[T]:
    """Run `func(*args)` on `nprocs` ranks: by default one per accelerator, else 1.

    With `join`, wait for them, and raise RankFailed if one fails. Without it, a job that is still
    running when Python exits is waited for, or stopped if it is a `daemon`. `options` are those of
    `oarlock launch`, such as `env`, `max_restarts`, `preload` and `timeout`, and Paddle's.
    """
    if not callable(func):
        raise TypeError(f"spawn() needs a function, not {type(func).__name__}; pass it uncalled")
    if isinstance(args, str | bytes | dict) or not isinstance(args, Iterable):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}; write args=(value,)")
    print_config = options.pop("print_config", False)
    flags = list(as_flags(nprocs, options))
    environ = rank_environment()
    if not {"hosts", "hostfile", "ips", "nnodes", "standalone"} & dict(flags).keys():
        flags.append(("nnodes", "1"))  # A scheduler's variables must not add hosts.
    try:
        spec = make_spec(flags, None, environ)
    except UsageError as error:
        raise with_keywords(error) from None
    size = _size(spec)
    if print_config:
        print_settings(spec)
    # The agent works out the spec again, and must come to the same id and the same size.
    flags.append(("job-id", spec.job_id))
    if not spec.cluster:
        flags.append(("nprocs", str(size)))

    job: Job[T] = _start(func, tuple(args), spec, size, flags, environ, daemon)
    session = job._session
    try:
        job._wait(lambda: session.attempt >= 0)
        if session.refusal:
            raise with_keywords(session.refusal)
        if join:
            job.join()
    except BaseException:
        job.terminate()  # The caller gets no job with which to do that.
        job._reported = True
        raise
    finally:
        _forget_ended_jobs()
    return job


def _start(
    func: Callable[..., T],
    args: tuple[Any, ...],
    spec: Spec,
    size: int,
    flags: list[tuple[str, str]],
    environ: dict[str, str],
    daemon: bool,
) -> Job[T]:
    """Pickle the work and start the keeper. The pickle, which may be large, is freed on return."""
    work = io.BytesIO()
    pickler = Outbound(work)
    pickler.ship(func, args)
    session = Session(size, is_local=not spec.cluster)
    job: Job[T] = Job(session, spec.job_id, pickler.definitions, spec.max_restarts)
    _unfinished[job] = daemon
    try:
        caller = Caller(
            channel=session.agent_end.fileno(),
            title=f"spawn({getattr(func, '__qualname__', type(func).__name__)})",
            path=[os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)],
            argv=list(map(str, sys.argv)),
            sources=pickler.sources,
            result_files=dict(enumerate(session.result_files)),
        )
        with open(payloads.write(flags, caller, work.getbuffer()), "rb") as payload:
            session.start(payload.fileno(), environ)
    except BaseException:
        del _unfinished[job]
        session.release()
        raise
    return job


def _forget_ended_jobs() -> None:
    """A job that has failed unseen stays, so that its failure is reported when Python exits."""
    for job in list(_unfinished):
        if job._reported or (job._session.ended and not job._failure()):
            _unfinished.pop(job, None)


def _size(spec: Spec) -> int:
    cluster = spec.cluster
    if cluster is None:
        return spec.host.nprocs
    hosts_count_for_themselves = "nprocs" in spec.sources and not spec.host.nprocs
    if cluster.starter != "ssh" or cluster.is_elastic or hosts_count_for_themselves:
        raise SettingError(
            "spawn() returns every rank's result, so it must start a known number of them itself",
            "give it hosts=[...], or use oarlock launch",
        )
    return sum(spec.host.nprocs or host.slots for host in cluster.hosts)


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
            if daemon:
                job.terminate()
            if not job._reported:
                job.join()
        except Error as error:
            print(f"oarlock: {error}", file=sys.stderr)
            linux.override_exit_code(getattr(error, "exit_code", 1))


def _disown_all() -> None:
    """A forked child has no part in its parent's jobs."""
    for job in _unfinished:
        job._session.release()
    _unfinished.clear()


os.register_at_fork(after_in_child=_disown_all)
