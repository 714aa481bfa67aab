"""A job's description, checked as a whole before anything starts."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from oarlock import linux
from oarlock.env import command, devices
from oarlock.env.devices import Inventory
from oarlock.env.inherited import stale_names
from oarlock.env.kinds import CPU
from oarlock.env.roles import Roles, read_roles
from oarlock.env.settings import Settings
from oarlock.env.values import LOOPBACK, MAX_RANKS
from oarlock.text import FIRST_SERVER, counted

STDOUT, STDERR = 1, 2

# Accelerators that oarlock cannot list. Where one is present, CPU is only a guess.
_UNLISTED = ("kfd", "accel", "accel0", "cambricon_ctl", "davinci_manager", "neuron0", "nvhost-gpu")

# Scripts and frameworks must agree with the launcher on these, so --env cannot change them.
_DECIDED_BY = {
    "MASTER_ADDR": "use --master-addr",
    "MASTER_PORT": "use --master-port",
    **dict.fromkeys(("TRAINING_ROLE", "PADDLE_PSERVERS_IP_PORT_LIST"), "use --server-num"),
    "OARLOCK_JOB_ID": "use --job-id",
    "OARLOCK_ATTEMPT": "oarlock counts the restarts; drop it",
    **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "PADDLE_TRAINERS_NUM"), "use -n"),
    **dict.fromkeys(
        ("RANK", "LOCAL_RANK", "PADDLE_TRAINER_ID"), "each rank needs its own; drop it"
    ),
}


class Member(NamedTuple):
    """One host's share of a job."""

    name: str
    address: str
    nprocs: int
    inventory: Inventory
    cores: int  # in its affinity mask
    quota: float | None = None  # cores' worth of time that its cgroup grants
    surely_cpu: bool = True
    roles: Roles = Roles()

    @property
    def size(self) -> int:
        return self.nprocs + self.roles.servers

    @property
    def endpoints(self) -> list[tuple[str, int | None]]:
        """Of its ranks and then its servers. The port is None unless the user chose it."""
        usual = [(self.address, None)]
        return [
            *(self.roles.listed_trainers or usual * self.nprocs),
            *(self.roles.listed_servers or usual * self.roles.servers),
        ]

    @property
    def usable_cores(self) -> int:
        return _usable(self.cores, self.quota)


class Spec(NamedTuple):
    command: tuple[str, ...]
    job_id: str
    host: Member
    environ: Mapping[str, str]  # the user's, without what is stale
    stale: frozenset[str]
    env: Mapping[str, str]  # from --env
    sources: Mapping[str, str]  # the flag or variable behind each setting that has one
    hidden: frozenset[tuple[int, int]] = frozenset()  # ranks' streams kept off the console
    log_dir: str | None = None
    log_overwrite: bool = False
    master_addr: str = LOOPBACK
    master_port: int | None = None
    start_port: int | None = None
    role: str = "default"
    isolate_devices: bool = False
    preload: tuple[str, ...] = ()
    max_restarts: int = 0
    grace: float = 10.0
    timeout: float | None = None
    stall_timeout: float | None = None
    exit_timeout: float | None = None


def make_spec(
    flags: Iterable[tuple[str, str]],
    words: Sequence[str] | None,
    environ: Mapping[str, str],
    assume_gpus: int | None = None,
    import_path: Sequence[str] = (),
) -> Spec:
    """`words` are the script and its arguments, or None for a plan that will not be run.
    `import_path` is where ranks will look for modules, besides the usual places.

    Raises ValueError for a bad option, and RuntimeError where the host lacks the devices.
    """
    stale = stale_names(environ)
    own = {name: value for name, value in environ.items() if name not in stale}
    settings = Settings(flags, own)
    for name in settings.env.keys() & _DECIDED_BY.keys():
        raise ValueError(f"--env cannot set {name}: {_DECIDED_BY[name]}")
    host = _this_host(settings, own | settings.env, assume_gpus)
    job_id = settings.get("job_id") or os.urandom(3).hex()
    as_given: dict[str, Any] = {
        name: settings.get(name)
        for name in set(Spec._fields) - {"job_id", "log_dir"}
        if settings.get(name) is not None
    }
    as_given.setdefault("master_addr", host.address)
    run = () if words is None else command.resolve(words, settings, own | settings.env)
    if run and settings.get("preload"):
        command.check_preload(run, settings, own | settings.env, import_path)
    return Spec(
        command=run,
        job_id=job_id,
        host=host,
        environ=own,
        stale=stale,
        env=settings.env,
        sources=settings.sources,
        hidden=_hidden_streams(settings, host.nprocs, host.roles.servers),
        log_dir=_log_dir(settings, own),
        **as_given,
    )


def _usable(cores: int, quota: float | None) -> int:
    return max(1, min(cores, int(quota or cores)))


def _this_host(settings: Settings, environ: Mapping[str, str], assume_gpus: int | None) -> Member:
    inventory = devices.find(settings.get("device"), environ, assume_gpus)
    if settings.get("device", CPU) != CPU and not inventory.devices:
        raise RuntimeError(
            f"{settings.sources['device']}: no {inventory.kind.name.upper()} is visible "
            f"({inventory.why}); check {inventory.kind.mask}, or use --device cpu"
        )
    if labels := settings.get("devices"):
        if not inventory.devices:
            raise ValueError(
                f"{settings.sources['devices']}: {inventory.why}; "
                f"for ranks on CPU, use -n {len(labels)} instead"
            )
        inventory = inventory.select(labels, settings.sources["devices"])
    cores, quota, roles = linux.allowed_cores(), linux.cpu_quota(), read_roles(settings)
    return Member(
        name=os.uname().nodename,
        address=settings.get("address", LOOPBACK),
        nprocs=_rank_count(settings, inventory, _usable(cores, quota), roles),
        inventory=inventory,
        cores=cores,
        quota=quota,
        surely_cpu=settings.get("device") == CPU
        or not any(os.path.exists(f"/dev/{name}") for name in _UNLISTED),
        roles=roles,
    )


def _rank_count(settings: Settings, inventory: Inventory, cores: int, roles: Roles) -> int:
    available = len(inventory.devices)
    wanted: int | str | None = len(roles.listed_trainers) or settings.get("nprocs")
    if not isinstance(wanted, int):
        count = available or (cores if wanted == "all" else 1)
        if count > MAX_RANKS:
            raise ValueError(f"{count} ranks are more than a host's limit of {MAX_RANKS}; pass -n")
        return count
    source = settings.sources.get("nprocs") or settings.sources["trainers"]
    too_many = available and wanted > available and not settings.get("share_devices")
    if settings.get("devices") and (too_many or wanted < available):
        sharing = ", or pass --share-devices" if too_many else ""
        raise ValueError(
            f"{source} disagrees with {inventory.why}, which lists {counted(available, 'device')}; "
            f"drop the count to get one rank per device{sharing}"
        )
    if too_many:
        raise RuntimeError(
            f"{source} asks for more ranks than there are accelerators ({inventory.why}); "
            f"use -n {available}, --share-devices or --device cpu"
        )
    return wanted


def _hidden_streams(settings: Settings, nprocs: int, servers: int) -> frozenset[tuple[int, int]]:
    everyone = [*range(nprocs), *range(FIRST_SERVER, FIRST_SERVER + servers)]
    shown = settings.get("show_ranks", set(everyone))
    if max(settings.get("show_ranks", ()), default=0) >= nprocs:
        raise ValueError(
            f"{settings.sources['show_ranks']}: there is no rank {max(shown)}; "
            f"the last is {nprocs - 1}"
        )

    def streams(setting: str, rank: int) -> int:
        table: dict[int | None, int] = settings.get(setting, {})
        return table.get(rank, table.get(None, 0))

    return frozenset(
        (rank, stream)
        for rank in everyone
        for stream in (STDOUT, STDERR)
        if rank not in shown or stream & streams("redirects", rank) & ~streams("tee", rank)
    )


def _log_dir(settings: Settings, environ: Mapping[str, str]) -> str | None:
    if folder := settings.get("log_dir"):
        return os.path.abspath(str(folder))
    # Like torchrun, find a place for the files that --tee and --redirects ask for.
    if any(bits for name in ("tee", "redirects") for bits in settings.get(name, {}).values()):
        return os.path.join(environ.get("TMPDIR") or "/tmp", f"oarlock-logs-{os.urandom(6).hex()}")
    return None
