"""Decides whether a job spans several hosts, and how those hosts find each other."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from oarlock.env import scheduler, slurm, values
from oarlock.env.hostfile import Host, read_hostfile
from oarlock.env.options import NO_ETCD
from oarlock.env.settings import Settings
from oarlock.errors import SettingError
from oarlock.text import counted

DEFAULT_PORT = 29500

_HOST_LISTS = ("hosts", "hostfile", "ips", "servers")
_ABOUT_ONE_HOST = ("node_rank", "address", "ips", "servers", "trainers")


class Cluster(NamedTuple):
    """How many hosts a job has, and where they meet.

    If `starter` is set, this process is a remote launcher: it runs no ranks, and uses that starter
    to start an agent on each of `hosts`. Its `master` may then be empty, which means that it
    listens on all of its addresses.
    """

    least: int  # the fewest hosts with which the job runs
    most: int
    master: str  # the host of the hub
    port: int
    node: int | None = None  # this host's place among the hosts, if it asks for one
    starter: str = ""  # "ssh" or "slurm"
    hosts: tuple[Host, ...] = ()  # empty unless the hosts are known beforehand
    job_id: str | None = None  # the id that the scheduler has given the job
    # These follow torchrun's rendezvous.
    is_dynamic: bool = False  # With c10d, `node` is only a wish, and any host may have the hub.
    is_host: bool | None = None  # whether this host has the hub, if the user has said so
    gpus: tuple[slurm.Gpus, ...] = ()  # what SLURM has given the job on each of `hosts`

    @property
    def may_host(self) -> bool:
        """True if this host's agent should try to host the hub."""
        if self.is_host is not None:
            return self.is_host
        return self.is_dynamic or self.node in (None, 0)

    @property
    def is_elastic(self) -> bool:
        return self.least < self.most

    @property
    def own_address(self) -> str:
        """This host's address in one of Paddle's lists, or '' if there is no such list."""
        if self.hosts and self.node is not None:
            return self.hosts[self.node].name
        return ""


def read_cluster(settings: Settings, environ: Mapping[str, str]) -> Cluster | None:
    """Describe the job's hosts, or return None for a job on this host alone.

    The user's settings come first. A scheduler's variables fill in what they leave open.
    """
    cluster = _find_hosts(settings, environ)
    if cluster and settings.get("rdzv_backend", "").startswith("etcd"):
        raise settings.sources["rdzv_backend"].error(NO_ETCD.problem, NO_ETCD.fix, NO_ETCD.flags)
    return cluster


def _find_hosts(settings: Settings, environ: Mapping[str, str]) -> Cluster | None:
    if _flags_ask_for_this_host(settings):
        return None
    hosts = _ssh_hosts(settings)
    if hosts:
        return _remote_launch(settings, "ssh", hosts)
    listed = _listed_addresses(settings)
    if len(listed) > 1:
        return _from_listed_addresses(settings, listed)
    if settings.get("nnodes") == (1, 1):
        _refuse_node_rank(settings)
        return None
    is_started_by_hand = settings.get("master_addr") and settings.get("nnodes")
    if not is_started_by_hand and _has_whole_allocation(environ):
        return _from_allocation(settings, environ)
    return _from_master(settings, scheduler.read_hints(settings, environ))


def cpu_slots(environ: Mapping[str, str]) -> int:
    """Return the default number of ranks for a job on one host that has no accelerator."""
    if _has_whole_allocation(environ):
        tasks_by_node = slurm.tasks(environ, "SLURM_TASKS_PER_NODE")
        if len(tasks_by_node) == 1:
            return min(tasks_by_node[0], values.MAX_RANKS)
    return 1


def _flags_ask_for_this_host(settings: Settings) -> bool:
    """Say whether a flag asks for one host, as `--nnodes 1` does, and no flag lists hosts.

    The job then stays on this host, whatever variables such as OARLOCK_HOSTS say.
    """
    if settings.get("nnodes") != (1, 1) or not settings.is_from_flag("nnodes"):
        return False
    return not any(settings.is_from_flag(setting) for setting in _HOST_LISTS)


def _has_whole_allocation(environ: Mapping[str, str]) -> bool:
    """Say whether this is the only launcher in a SLURM allocation, and not one task of srun."""
    return slurm.in_allocation(environ) and not slurm.in_step(environ)


def _ssh_hosts(settings: Settings) -> Sequence[Host]:
    hosts: Sequence[Host] = settings.get("hosts", ())
    hostfile = settings.get("hostfile")
    if hosts and hostfile:
        raise SettingError(
            "--hosts and --hostfile both list the hosts",
            "give only one",
            option="hostfile",
            flags=("--hosts", "--hostfile"),
        )
    if hostfile:
        return read_hostfile(hostfile)
    return hosts


def _remote_launch(settings: Settings, starter: str, hosts: Sequence[Host]) -> Cluster:
    """Describe a job whose agents this process starts, on as many of `hosts` as it may use."""
    least, most = settings.get("nnodes", (len(hosts), len(hosts)))
    if least > len(hosts):
        available = f"there are only {len(hosts)} hosts"
        if len(hosts) == 1:
            available = "there is only 1 host"
        raise settings.sources["nnodes"].error(f"{available} to start on", "add some, or drop it")
    for setting in _ABOUT_ONE_HOST:
        if settings.get(setting):
            source = settings.sources[setting]
            problem = f"{source} is about one host, and this starts all"
            raise SettingError(problem, "drop it", source.option, source.flags)
    return Cluster(
        least=least,
        most=min(most, len(hosts)),
        master=settings.get("master_addr", ""),
        port=settings.get("master_port", 0),
        starter=starter,
        hosts=tuple(hosts[:most]),
    )


def _from_allocation(settings: Settings, environ: Mapping[str, str]) -> Cluster | None:
    """Describe a job on all the nodes of a SLURM allocation."""
    from oarlock.env import gres

    components = slurm.count(environ, "SLURM_HET_SIZE")
    if components > 1:
        raise SettingError(
            f"this SLURM job is heterogeneous, and oarlock would use only the first of its "
            f"{components} components",
            f"start it with srun --het-group=0-{components - 1} and one task on each node, or "
            "pass --standalone to run on this host only",
            flags=("--standalone",),
        )
    names = slurm.nodes(environ, "SLURM_JOB_NODELIST")
    if names == [environ.get("SLURMD_NODENAME")] and not settings.get("nnodes"):
        return None
    tasks_by_node = iter(slurm.tasks(environ, "SLURM_TASKS_PER_NODE"))
    hosts = [Host(name, slots=next(tasks_by_node, 1)) for name in names]
    cluster = _remote_launch(settings, "slurm", hosts)
    gpus_by_node, warnings = gres.ask_or_warn(environ)
    settings.notes += warnings
    return cluster._replace(
        job_id=f"slurm-{environ['SLURM_JOB_ID']}",
        gpus=tuple(gpus_by_node.get(host.name, slurm.Gpus()) for host in cluster.hosts),
    )


def _listed_addresses(settings: Settings) -> list[str]:
    """Return the distinct hosts in Paddle's --ips, or else in its --trainers and --servers."""
    if settings.get("ips"):
        return list(settings.get("ips"))
    endpoints = [*settings.get("trainers", ()), *settings.get("servers", ())]
    listed = list(dict.fromkeys(address for address, _ in endpoints))
    if len(listed) > 1 and not settings.get("address"):
        from oarlock.env.addresses import is_local

        if all(map(is_local, listed)):
            return []
    return listed


def _from_listed_addresses(settings: Settings, listed: list[str]) -> Cluster:
    """Describe a job in Paddle's style, where every host gets the same command and full list."""
    count = len(listed)
    if settings.get("nnodes", (count, count)) != (count, count):
        source = settings.sources["nnodes"]
        problem = f"{source} disagrees with the {count} listed"
        raise SettingError(problem, option=source.option, flags=source.flags)
    node = settings.get("node_rank")
    if node is None:
        node = _find_this_host(listed, settings.get("address"))
    _check_node(node, count)
    return Cluster(
        least=count,
        most=count,
        master=settings.get("master_addr", listed[0]),
        port=settings.get("master_port") or DEFAULT_PORT,
        node=node,
        hosts=tuple(Host(name, slots=0) for name in listed),
    )


def _find_this_host(listed: list[str], own_address: str | None) -> int:
    """Return this host's position in a list of addresses."""
    from oarlock.env.addresses import is_local

    if own_address:
        matches = [address for address in listed if address == own_address]
    else:
        matches = [address for address in listed if is_local(address)]
    if len(matches) == 1:
        return listed.index(matches[0])
    how_many = "none"
    if matches:
        how_many = "several"
    raise SettingError(
        f"this host has {how_many} of the addresses {', '.join(listed[:8])}",
        "say which it is with --host or --node-rank",
        flags=("--host", "--node-rank"),
    )


def _from_master(settings: Settings, hints: scheduler.SchedulerHints) -> Cluster | None:
    """Describe a job whose hosts each start their own agent, and meet at the master."""
    least, most = settings.get("nnodes", hints.nnodes)
    if most == 1:
        _refuse_node_rank(settings)
        return None
    master = _master(settings, hints)
    port = settings.get("master_port") or hints.port or DEFAULT_PORT
    node = settings.get("node_rank", hints.node)
    cluster = Cluster(least, most, master, port, node, job_id=hints.job_id)
    if settings.is_dynamic:
        return _as_dynamic(cluster, settings, hints)
    _check_node(node, most)
    return cluster


def _master(settings: Settings, hints: scheduler.SchedulerHints) -> str:
    master = settings.get("master_addr", hints.master)
    if master:
        return str(master)
    source = settings.sources["nnodes"]
    if not settings.is_dynamic and "node_rank" not in settings.sources:
        raise source.error(
            "the hosts need a place to meet",
            "give each of them the same --master HOST:PORT, or start all from here with --hosts",
            flags=("--master", "--hosts"),
        )
    settings.note(source, "without --master, all nodes must be on this host, as in torchrun")
    return values.LOOPBACK


def _as_dynamic(cluster: Cluster, settings: Settings, hints: scheduler.SchedulerHints) -> Cluster:
    """Follow c10d, which ignores node ranks. Those that make sense still put the hosts in order."""
    node = cluster.node
    # Every node is told 0 if sbatch's shell has filled in $SLURM_NODEID, so srun knows better.
    if node == 0 and hints.node:
        node = hints.node
    if node is not None and node >= cluster.most:
        node = None
    return cluster._replace(node=node, is_dynamic=True, is_host=settings.get("is_host"))


def _refuse_node_rank(settings: Settings) -> None:
    """Refuse any node rank but 0 for a job that has one host, unless torchrun would ignore it."""
    if not settings.get("node_rank"):
        return
    source = settings.sources["node_rank"]
    if not settings.is_dynamic:
        raise source.error("the job has one host", "pass --nnodes", flags=("--nnodes",))
    settings.note(source, "the job has one host, unless you pass --nnodes")


def _check_node(node: int | None, hosts: int) -> None:
    if node is not None and node >= hosts:
        raise SettingError(
            f"this is node {node} of {counted(hosts, 'host')}, which count from 0",
            "lower --node-rank, or raise --nnodes",
            option="node-rank",
            flags=("--node-rank", "--nnodes"),
        )
