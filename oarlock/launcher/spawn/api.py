"""spawn() itself."""

import atexit
import io
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from oarlock import linux
from oarlock.env.spec import Spec, make_spec
from oarlock.errors import Error, SettingError, UsageError
from oarlock.launcher.spawn import payloads
from oarlock.launcher.spawn.job import Job
from oarlock.launcher.spawn.options import as_flags, with_keywords
from oarlock.launcher.spawn.pickling import Outbound
from oarlock.launcher.spawn.session import Session, rank_environment

T = TypeVar("T")

# The jobs whose end nobody has seen yet, and whether each is a daemon.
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
    flags, environ = list(as_flags(nprocs, options)), rank_environment()
    if not {"hosts", "hostfile", "ips", "nnodes", "standalone"} & dict(flags).keys():
        flags.append(("standalone", "true"))  # whatever a scheduler's variables say
    try:
        spec = make_spec(flags, None, environ)
    except UsageError as error:
        raise with_keywords(error) from None
    size = _size(spec)
    if print_config:
        print_settings(spec)
    pickler = Outbound(work := io.BytesIO())
    pickler.ship(func, tuple(args))

    flags += [("job-id", spec.job_id), *[("nprocs", str(size))] * (not spec.cluster)]
    header: dict[str, Any] = {
        "flags": flags,
        "title": f"spawn({getattr(func, '__qualname__', type(func).__name__)})",
        "path": [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)],
        "argv": list(map(str, sys.argv)),
        "sources": pickler.sources,
    }
    session = Session(size, is_local=not spec.cluster)
    job: Job[T] = Job(session, spec.job_id, pickler.definitions, spec.max_restarts)
    _unfinished[job] = daemon
    try:
        header |= {"channel": session.far_end.fileno(), "slots": dict(enumerate(session.slots))}
        with open(payloads.write(header, work.getbuffer()), "rb") as payload:
            session.start(payload.fileno(), environ)
    except BaseException:
        del _unfinished[job]
        session.release()
        raise
    del pickler, work

    try:
        job._wait(lambda: session.attempt >= 0)
        if session.refusal:
            job._reported = True
            raise with_keywords(SettingError(session.refusal))
        if join:
            job.join()
    except BaseException:
        job.terminate()  # the caller gets no job to do that with
        job._reported = True
        raise
    finally:
        for known in list(_unfinished):
            if known._reported or (known._session.ended and not known._failure()):
                _unfinished.pop(known, None)
    return job


def _size(spec: Spec) -> int:
    if not (cluster := spec.cluster):
        return spec.host.nprocs
    if (
        cluster.starter != "ssh"
        or cluster.is_elastic
        or ("nprocs" in spec.sources and not spec.host.nprocs)
    ):
        raise ValueError(
            "spawn() returns every rank's result, so it must start a known number of them itself; "
            "give it hosts=[...], or use oarlock launch"
        )
    return sum(spec.host.nprocs or host.slots for host in cluster.hosts)


def print_settings(spec: Spec) -> None:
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
    while _unfinished:
        _unfinished.popitem()[0]._session.release()


os.register_at_fork(after_in_child=_disown_all)
