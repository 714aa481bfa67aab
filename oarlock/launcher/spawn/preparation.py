"""Turns flags and a function into all that a Session needs, for spawn() and for pools."""

import os
import sys
import warnings
from typing import Any, NamedTuple

from oarlock import interrupts, paths
from oarlock.env.spec import Spec, make_spec
from oarlock.errors import SettingError
from oarlock.launcher.description import Caller
from oarlock.launcher.spawn import pickling
from oarlock.launcher.spawn.descriptors import DescriptorServer
from oarlock.launcher.spawn.session import Launch


class Settings(NamedTuple):
    """A job's options, once they have been checked."""

    flags: list[tuple[str, str]]
    environ: dict[str, str]
    spec: Spec
    size: int


@interrupts.defer
def check_flags(flags: list[tuple[str, str]]) -> Settings:
    """Raises UsageError if no job could start with these flags."""
    environ = _rank_environment()
    if not {"hosts", "hostfile", "ips", "nnodes", "standalone"} & dict(flags).keys():
        flags = [*flags, ("nnodes", "1")]  # A scheduler's variables must not add hosts.
    spec = make_spec(flags, None, environ)
    size = _size(spec)
    # The agent works out the spec again, and must come to the same id and the same size.
    flags = [*flags, ("job-id", spec.job_id)]
    if not spec.cluster:
        flags.append(("nprocs", str(size)))
    return Settings(flags, environ, spec, size)


def prepare(settings: Settings, call: pickling.Call, title: str) -> tuple[Launch, list[Any]]:
    """Pickle the call, and return what starts its job, and its originals. This opens nothing."""
    spec = settings.spec
    pickled = pickling.dump_call(call, local=not spec.cluster)
    for warning in pickled.warnings:
        warnings.warn(warning, stacklevel=3)
    server = None
    if setup := pickled.sharing:
        server = DescriptorServer(
            setup.address,
            pickled.descriptors,
            setup.streams,
            settings.size + spec.host.roles.servers,
            spec.max_restarts,
            pickled.locks,
        )
    caller = Caller(
        channel=None,
        title=title,
        path=import_path(),
        argv=list(map(str, sys.argv)),
        sources=pickled.sources,
        result_files={},
    )
    launch = Launch(settings.flags, caller, pickled.pickles, settings.environ, server)
    return launch, pickled.originals


def import_path() -> list[str]:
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


def _size(spec: Spec) -> int:
    cluster = spec.cluster
    if cluster is None:
        return spec.host.nprocs
    hosts_count_for_themselves = "nprocs" in spec.sources and not spec.host.nprocs
    if cluster.starter != "ssh" or cluster.is_elastic or hosts_count_for_themselves:
        raise SettingError(
            "spawn() and Pool return every rank's result, so they must start a known number of "
            "ranks themselves",
            "give it hosts=[...], or use oarlock launch",
        )
    return sum(spec.host.nprocs or host.slots for host in cluster.hosts)
