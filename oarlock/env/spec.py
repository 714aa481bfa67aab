"""Builds a job's description, the `Spec`, and checks it as a whole before anything starts."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from oarlock.env import command, counts, inner_launchers
from oarlock.env.cluster import Cluster, read_cluster
from oarlock.env.inherited import PLANNED, TOKEN_VARIABLE, stale_names
from oarlock.env.member import Member as Member
from oarlock.env.member import Share as Share
from oarlock.env.member import this_host
from oarlock.env.settings import Settings
from oarlock.env.source import Source
from oarlock.env.values import LOOPBACK
from oarlock.errors import SettingError

# These are bits, as in the values of torchrun's --redirects and --tee.
STDOUT = 1
STDERR = 2

_JOIN_TIMEOUT = 600.0

# Scripts and frameworks must agree with the launcher on the variables in the next two tables, so
# --env cannot change them.
_FLAG_FOR_VARIABLE = {
    "MASTER_ADDR": "--master-addr",
    "MASTER_PORT": "--master-port",
    "TRAINING_ROLE": "--server-num",
    "PADDLE_PSERVERS_IP_PORT_LIST": "--server-num",
    "OARLOCK_JOB_ID": "--job-id",
    "WORLD_SIZE": "-n",
    "LOCAL_WORLD_SIZE": "-n",
    "PADDLE_TRAINERS_NUM": "-n",
}
_REASON_AND_FIX_FOR_VARIABLE = {
    TOKEN_VARIABLE: ("others can read a command line", "export it instead"),
    "OARLOCK_ATTEMPT": ("oarlock counts the restarts", "drop it"),
    "RANK": ("each rank needs its own", "drop it"),
    "LOCAL_RANK": ("each rank needs its own", "drop it"),
    "PADDLE_TRAINER_ID": ("each rank needs its own", "drop it"),
}


class Spec(NamedTuple):
    """A job as this host sees it.

    Each field from `show_ranks` on takes the value of the setting with its name, if there is one.
    """

    command: tuple[str, ...]
    job_id: str
    host: Member
    environ: Mapping[str, str]  # the user's variables, without the stale ones
    stale: frozenset[str]  # the inherited variables that describe an outer job
    env: Mapping[str, str]  # the assignments of --env
    sources: Mapping[str, Source]  # the flag or variable behind each setting that the user gave
    cluster: Cluster | None = None  # None for a job on this host alone
    notes: Sequence[str] = ()  # The user is told these when the job starts.
    may_change_master_port: bool = False  # If `master_port` is busy, a free port will do.
    folder: str = ""  # the agent's private folder, which ends with the job; a preview has none
    cpus: Sequence[frozenset[int]] = ()  # by local rank, with --numa-binding; empty if unbound
    show_ranks: Collection[int] | None = None
    show_local: Collection[int] | None = None
    redirects: Mapping[int | None, int] = {}  # streams by local rank; the key None is for all
    tee: Mapping[int | None, int] = {}
    log_dir: str | None = None
    log_overwrite: bool = False
    no_record: bool = False
    record_size: int = 40 << 20
    master_addr: str = LOOPBACK
    master_port: int | None = None
    start_port: int | None = None
    run_mode: str = ""
    with_gloo: int | None = None
    gloo_port: int | None = None
    role: str = "default"
    isolate_devices: bool = False
    preload: tuple[str, ...] = ()
    replace_gloo: bool = False
    mpi: str = "auto"
    max_restarts: int = 0
    grace: float = 10.0
    timeout: float | None = None
    stall_timeout: float | None = None
    exit_timeout: float | None = None
    warn_after: float = 60.0
    collective_timeout: float | None = None
    trace: str | None = None
    no_watch: bool = False
    join_timeout: float = _JOIN_TIMEOUT
    last_call: float | None = None
    ssh: Sequence[str] = ("ssh",)
    interface: str | None = None

    @property
    def is_remote_launcher(self) -> bool:
        """True if this process runs no ranks, and instead starts an agent on each host."""
        return bool(self.cluster and self.cluster.starter)

    @property
    def first_long_wait(self) -> float:
        """After so many seconds, a wait in a collective gets a warning or fails the attempt."""
        return min(self.warn_after, self.collective_timeout or self.warn_after)

    def cpus_of(self, local: int) -> frozenset[int]:
        """Return the CPUs to which a local rank is bound, or none. Servers are never bound."""
        if local < len(self.cpus):
            return self.cpus[local]
        return frozenset()

    def shows(self, rank: int, local: int, stream: int) -> bool:
        """Say whether a rank's STDOUT or STDERR reaches the console. `local` is its local rank."""
        if self.show_ranks is not None and rank not in self.show_ranks:
            return False
        if self.show_local is not None and local not in self.show_local:
            return False
        hidden = _streams_of(local, self.redirects) & ~_streams_of(local, self.tee)
        return not stream & hidden


def _streams_of(local: int, streams_by_rank: Mapping[int | None, int]) -> int:
    return streams_by_rank.get(local, streams_by_rank.get(None, 0))


def make_spec(
    flags: Iterable[tuple[str, str]],
    words: Sequence[str] | None,
    environ: Mapping[str, str],
    assume_gpus: int | None = None,
    import_path: Sequence[str] = (),
    share: Share | None = None,
) -> Spec:
    """Describe the job that these flags and variables ask for.

    `words` are the script and its arguments, or None for a job that is only going to be planned.
    `import_path` is where ranks will look for modules, besides the usual places. `share` is given
    if a remote launcher has started this process.

    Raises SettingError for a bad option, and MachineError if the host lacks the devices.
    """
    stale = stale_names(environ)
    own_environ = {name: value for name, value in environ.items() if name not in stale}
    settings = Settings(flags, own_environ)
    _check_env(settings.env)
    rank_environ = own_environ | settings.env

    cluster: Cluster | None
    if share:
        cluster = share.cluster
    else:
        # PLANNED is stale, but it tells that a scheduler's variables describe an outer job.
        planned = {name: environ[name] for name in stale & {PLANNED}}
        cluster = read_cluster(settings, own_environ | planned)
    counts.fit_counts(settings, cluster, share)
    host = this_host(settings, rank_environ, assume_gpus, cluster, share)

    fields = _fields_from(settings)
    fields["job_id"] = _job_id(settings, cluster, share)
    fields["log_dir"] = _log_dir(settings, own_environ)
    fields.setdefault("join_timeout", max(_JOIN_TIMEOUT, settings.get("least_join_timeout", 0)))
    if "trace" in fields:
        fields["trace"] = _trace_path(settings, is_written_here=share is None)
    if cluster:
        # The user's master is the hub. The frameworks' stores get an address and port later.
        fields["master_addr"] = LOOPBACK
        fields["master_port"] = None
        # Ranks have no use for the token, and some frameworks write all their variables to logs.
        own_environ.pop(TOKEN_VARIABLE, None)
    else:
        if settings.is_dynamic:
            # torchrun would not give these to the ranks, so the job must not fail because of them.
            fields.pop("master_addr", None)
            fields["may_change_master_port"] = True
        fields.setdefault("master_addr", host.address)
        _check_shown_ranks(settings, host)

    rank_command: tuple[str, ...] = ()
    if words is not None:
        rank_command = command.resolve(words, settings, rank_environ)
        if settings.get("preload"):
            command.check_preload(rank_command, settings, rank_environ, import_path)

    notes = settings.notes + inner_launchers.warnings(rank_command, rank_environ, host, cluster)
    if share:  # The remote launcher has shown them.
        notes = []
    # Inside a rank, SLURM's variables are only inherited.
    if "SLURM_JOB_ID" in environ and PLANNED not in environ:
        from oarlock.env import unused

        notes += unused.warnings(settings, own_environ, host, cluster, share)
    if settings.get("numa_binding") and not (cluster and cluster.starter):
        from oarlock.env import numa

        fields["cpus"], problems = numa.bind(settings, host, rank_environ, assume_gpus is not None)
        notes += problems
    return Spec(
        command=rank_command,
        host=host,
        environ=own_environ,
        stale=stale,
        env=settings.env,
        sources=settings.sources,
        cluster=cluster,
        notes=notes,
        **fields,
    )


def _fields_from(settings: Settings) -> dict[str, Any]:
    """Return the settings that have the name of a field of Spec."""
    return {name: settings.get(name) for name in Spec._fields if name in settings.sources}


def _check_env(assignments: Mapping[str, str]) -> None:
    """Refuse an --env for a variable that only the launcher may set."""
    for name in assignments:
        problem = f"--env cannot set {name}"
        if name in _FLAG_FOR_VARIABLE:
            flag = _FLAG_FOR_VARIABLE[name]
            raise SettingError(f"{problem}: use {flag}", option="env", flags=("--env", flag))
        if name in _REASON_AND_FIX_FOR_VARIABLE:
            reason, fix = _REASON_AND_FIX_FOR_VARIABLE[name]
            raise SettingError(f"{problem}: {reason}", fix, option="env", flags=("--env",))


def _check_shown_ranks(settings: Settings, host: Member) -> None:
    last = host.nprocs - 1
    highest = max(settings.get("show_ranks", ()), default=0)
    if highest > last:
        source = settings.sources["show_ranks"]
        raise source.error(f"there is no rank {highest}", f"the last is {last}")
    # torchrun accepts a filter with ranks that the job lacks.
    if min(settings.get("show_local", ()), default=0) > last:
        settings.note(settings.sources["show_local"], f"the last rank is {last}, so none is shown")


def _job_id(settings: Settings, cluster: Cluster | None, share: Share | None) -> str:
    """Take the id from the remote launcher, the user or the scheduler, or else make one up."""
    if share and share.cluster.job_id:
        return share.cluster.job_id
    if settings.get("job_id"):
        return str(settings.get("job_id"))
    if cluster and cluster.job_id:
        return cluster.job_id
    return os.urandom(3).hex()


def _trace_path(settings: Settings, is_written_here: bool) -> str:
    """The file is written when the job ends, which is too late to find out that it cannot be."""
    source = settings.sources["trace"]
    if settings.get("no_watch"):
        raise source.conflict(settings.sources["no_watch"], "give only one")
    path = os.path.abspath(str(settings.get("trace")))
    existing = path
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    can_write = os.access(existing, os.W_OK) and os.path.isdir(existing) == (existing != path)
    if is_written_here and not can_write:
        raise source.error("that file cannot be written", "give a file in a folder of your own")
    return path


def _log_dir(settings: Settings, environ: Mapping[str, str]) -> str | None:
    if settings.get("log_dir") == os.devnull:  # This is how to tell torchrun to keep no logs.
        return None
    if settings.get("log_dir"):
        return os.path.abspath(str(settings.get("log_dir")))
    # Like torchrun, find a place for the files that --tee and --redirects ask for.
    streams = [*settings.get("tee", {}).values(), *settings.get("redirects", {}).values()]
    if any(streams):
        return os.path.join(environ.get("TMPDIR") or "/tmp", f"oarlock-logs-{os.urandom(6).hex()}")
    return None
