"""A job's description, checked as a whole before anything starts."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from oarlock import linux
from oarlock.env import command, devices
from oarlock.env.cluster import Cluster, cpu_slots, read_cluster
from oarlock.env.devices import Inventory
from oarlock.env.inherited import TOKEN_VARIABLE, stale_names
from oarlock.env.kinds import CPU
from oarlock.env.roles import Roles, read_roles, trainer_count
from oarlock.env.settings import Settings
from oarlock.env.values import LOOPBACK, MAX_RANKS
from oarlock.text import counted

STDOUT, STDERR = 1, 2

# Scripts and frameworks must agree with the launcher on these, so --env cannot change them.
_DECIDED_BY = {
    "MASTER_ADDR": "use --master-addr",
    "MASTER_PORT": "use --master-port",
    **dict.fromkeys(("TRAINING_ROLE", "PADDLE_PSERVERS_IP_PORT_LIST"), "use --server-num"),
    TOKEN_VARIABLE: "others can read a command line; export it instead",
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
    interface: str = ""  # that has its address, in a job of several hosts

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
    cluster: Cluster | None = None  # if the job may span hosts
    show_ranks: Collection[int] | None = None
    show_local: Collection[int] | None = None
    redirects: Mapping[int | None, int] = {}  # streams by local rank
    tee: Mapping[int | None, int] = {}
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
    join_timeout: float = 600.0
    ssh: Sequence[str] = ("ssh",)
    interface: str | None = None

    @property
    def is_remote_launcher(self) -> bool:
        """It runs no ranks, and starts an agent on each host."""
        return bool(self.cluster and self.cluster.starter)

    def shows(self, rank: int, local: int, stream: int) -> bool:
        """Whether that stream reaches the console."""
        redirected, teed = (t.get(local, t.get(None, 0)) for t in (self.redirects, self.tee))
        return (
            (self.show_ranks is None or rank in self.show_ranks)
            and (self.show_local is None or local in self.show_local)
            and not stream & redirected & ~teed
        )


class Share(NamedTuple):
    """What a front has settled for the agent that it starts on a host."""

    cluster: Cluster
    name: str
    slots: int
    binding: bool  # else they count only on CPU


def make_spec(
    flags: Iterable[tuple[str, str]],
    words: Sequence[str] | None,
    environ: Mapping[str, str],
    assume_gpus: int | None = None,
    import_path: Sequence[str] = (),
    share: Share | None = None,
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
    cluster = share.cluster if share else read_cluster(settings, own)
    host = _this_host(settings, own | settings.env, assume_gpus, cluster, share)
    _check_shown(settings, host, cluster)
    job_id = (cluster and share and cluster.job_id) or settings.get("job_id")
    job_id = job_id or (cluster and cluster.job_id) or os.urandom(3).hex()
    as_given: dict[str, Any] = {
        name: settings.get(name)
        for name in set(Spec._fields) - {"job_id", "log_dir"}
        if settings.get(name) is not None
    }
    as_given.setdefault("master_addr", host.address)
    if cluster:  # those are the rendezvous's; the frameworks' stores get their own
        as_given |= {"master_addr": LOOPBACK, "master_port": None}
    run = () if words is None else command.resolve(words, settings, own | settings.env)
    if run and settings.get("preload"):
        command.check_preload(run, settings, own | settings.env, import_path)
    return Spec(
        command=run,
        job_id=job_id,
        host=host,
        # Ranks have no use for the token, and some frameworks write all their variables to logs.
        environ={k: v for k, v in own.items() if k != TOKEN_VARIABLE or not cluster},
        stale=stale,
        env=settings.env,
        sources=settings.sources,
        cluster=cluster,
        log_dir=_log_dir(settings, own),
        **as_given,
    )


def _usable(cores: int, quota: float | None) -> int:
    return max(1, min(cores, int(quota or cores)))


def _this_host(
    settings: Settings,
    environ: Mapping[str, str],
    assume_gpus: int | None,
    cluster: Cluster | None,
    share: Share | None,
) -> Member:
    cores, quota, roles = linux.allowed_cores(), linux.cpu_quota(), read_roles(settings, cluster)
    inventory = devices.find(settings.get("device"), environ, assume_gpus)
    unlisted = None if settings.get("device") == CPU else devices.unlisted_accelerator()
    host = Member(
        name=share.name if share else os.uname().nodename,
        address=settings.get("address") or (cluster and cluster.own_address) or LOOPBACK,
        nprocs=0,
        inventory=inventory,
        cores=cores,
        quota=quota,
        surely_cpu=not unlisted,
        roles=roles,
    )
    if cluster and cluster.starter:  # each host checks its own devices; a login node may have none
        count = settings.get("nprocs")
        return host._replace(nprocs=count if isinstance(count, int) else 0)
    inventory = _chosen_devices(settings, inventory)
    wanted, source = settings.get("nprocs"), settings.sources.get("nprocs", "")
    if (count := trainer_count(settings, cluster, roles)) is not None:
        wanted, source = count, "--trainers"
    elif wanted is None and share and share.binding:
        wanted, source = share.slots, f"the host list's {counted(share.slots, 'slot')}"
    if wanted == "all" and unlisted and not inventory.devices:
        raise RuntimeError(
            f"{source}: this host has an accelerator that oarlock cannot count ({unlisted}); "
            "give the number of ranks with -n, or add --device cpu for one rank per core"
        )
    on_cpu = (
        _usable(cores, quota) if wanted == "all" else share.slots if share else cpu_slots(environ)
    )
    nprocs = _rank_count(settings, inventory, wanted, source, on_cpu)
    if not nprocs + roles.servers:
        raise ValueError("this host would run nothing; give it a trainer or a server")
    return host._replace(nprocs=nprocs, inventory=inventory)


def _chosen_devices(settings: Settings, inventory: Inventory) -> Inventory:
    if settings.get("device", CPU) != CPU and not inventory.devices:
        other_meaning = ""
        if inventory.kind.name == "xpu":
            other_meaning = ". Here an XPU is Kunlunxin's; for Intel's GPUs, give only -n"
        raise RuntimeError(
            f"{settings.sources['device']}: no {inventory.kind.name.upper()} is visible "
            f"({inventory.why}); check {inventory.kind.mask}, or use --device cpu{other_meaning}"
        )
    if not (labels := settings.get("devices")):
        return inventory
    if not inventory.devices:
        raise ValueError(
            f"{settings.sources['devices']}: {inventory.why}; "
            f"for ranks on CPU, use -n {len(labels)} instead"
        )
    return inventory.select(labels, settings.sources["devices"])


def _rank_count(
    settings: Settings, inventory: Inventory, wanted: int | str | None, source: str, on_cpu: int
) -> int:
    available = len(inventory.devices)
    if not isinstance(wanted, int):
        count = available or on_cpu
        if count > MAX_RANKS:
            raise ValueError(f"{count} ranks are more than a host's limit of {MAX_RANKS}; pass -n")
        return count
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


def _check_shown(settings: Settings, host: Member, cluster: Cluster | None) -> None:
    for name in () if cluster else ("show_ranks", "show_local"):
        if (last := max(settings.get(name, ()), default=0)) >= host.nprocs:
            raise ValueError(
                f"{settings.sources[name]}: there is no rank {last}; the last is {host.nprocs - 1}"
            )


def _log_dir(settings: Settings, environ: Mapping[str, str]) -> str | None:
    if folder := settings.get("log_dir"):
        return os.path.abspath(str(folder))
    # Like torchrun, find a place for the files that --tee and --redirects ask for.
    if any(bits for name in ("tee", "redirects") for bits in settings.get(name, {}).values()):
        return os.path.join(environ.get("TMPDIR") or "/tmp", f"oarlock-logs-{os.urandom(6).hex()}")
    return None
