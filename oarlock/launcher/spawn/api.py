"""spawn(), which starts the same keeper and agent as `oarlock launch` does, to run a function."""

import atexit
import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from oarlock import interrupts, limits, linux, paths
from oarlock.env.spec import Spec, make_spec
from oarlock.errors import Error, SettingError, UsageError
from oarlock.launcher.description import Caller
from oarlock.launcher.spawn import pickling
from oarlock.launcher.spawn.descriptors import DescriptorServer
from oarlock.launcher.spawn.job import Job
from oarlock.launcher.spawn.options import as_flags, with_keywords
from oarlock.launcher.spawn.session import Launch, Session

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
    environ = _rank_environment()
    if not {"hosts", "hostfile", "ips", "nnodes", "standalone"} & dict(flags).keys():
        flags.append(("nnodes", "1"))  # A scheduler's variables must not add hosts.
    job: Job[T] | None = None
    try:
        spec = _make_spec(flags, environ)
        if print_config:
            print_settings(spec)
        job, launch = _prepare(pickling.Call(func, tuple(args), dict(kwargs)), spec, flags, environ)
        _unfinished[job] = daemon
        session = job._session
        session.start(launch)
        del launch  # The pickles, which may be large, are not needed while the job runs.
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


@interrupts.defer
def _make_spec(flags: list[tuple[str, str]], environ: dict[str, str]) -> Spec:
    try:
        return make_spec(flags, None, environ)
    except UsageError as error:
        raise with_keywords(error) from None


def _prepare(
    call: pickling.Call, spec: Spec, flags: list[tuple[str, str]], environ: dict[str, str]
) -> tuple[Job[Any], Launch]:
    """Pickle the call, and return a job with what starts it. Nothing is opened or started yet."""
    size = _size(spec)
    # The agent works out the spec again, and must come to the same id and the same size.
    flags = [*flags, ("job-id", spec.job_id)]
    if not spec.cluster:
        flags.append(("nprocs", str(size)))

    pickled = pickling.dump_call(call, local=not spec.cluster)
    for warning in pickled.warnings:
        warnings.warn(warning, stacklevel=3)
    server = None
    if setup := pickled.sharing:
        clients = size + spec.host.roles.servers
        server = DescriptorServer(
            setup.address,
            pickled.descriptors,
            setup.streams,
            clients,
            spec.max_restarts,
            pickled.locks,
        )
        # Our exit hook must run before multiprocessing's, which removes what the ranks share.
        with interrupts.deferred:
            atexit.unregister(_finish_all)
            atexit.register(_finish_all)
    caller = Caller(
        channel=None,
        title=f"spawn({getattr(call.func, '__qualname__', type(call.func).__name__)})",
        path=_import_path(),
        argv=list(map(str, sys.argv)),
        sources=pickled.sources,
        result_files={},
    )
    session = Session(size, is_local=not spec.cluster)
    job: Job[Any] = Job(session, spec.job_id, pickled.originals, spec.max_restarts)
    return job, Launch(flags, caller, pickled.pickles, environ, server)


def _import_path() -> list[str]:
    """Return sys.path in absolute form. A relative entry leads nowhere from a deleted folder."""
    entries = [entry for entry in sys.path if isinstance(entry, str)]
    if paths.working_folder() is None:
        return list(filter(os.path.isabs, entries))
    return list(map(os.path.abspath, entries))


def _rank_environment() -> dict[str, str]:
    """Return our environment, without what a notebook's kernel has set for itself."""
    environ = dict(os.environ)
    environ.pop("PYTHON_EXEC", None)  # Pickled code runs only on this version of Python.
    if "inline" in environ.get("MPLBACKEND", ""):
        del environ["MPLBACKEND"]
    if "ipykernel" in sys.modules:
        for name in "FORCE_COLOR", "CLICOLOR_FORCE":
            environ.pop(name, None)
    return environ


def _forget_ended_jobs() -> None:
    """A job that has failed unseen stays, so that its failure is reported when Python exits."""
    for job in list(_unfinished):
        has_failed = job._failure() or job._session.error
        if job._session.ended and (job._reported or not has_failed):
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
