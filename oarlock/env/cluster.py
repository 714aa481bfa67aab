"""Whether a job spans hosts, and how they find each other: from settings, else the scheduler."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from oarlock.env import slurm, values
from oarlock.env.hostfile import Host, read_hostfile
from oarlock.env.inherited import PLANNED
from oarlock.env.settings import Settings
from oarlock.text import counted

DEFAULT_PORT = 29500


class Cluster(NamedTuple):
    least: int  # hosts
    most: int
    master: str  # where the rendezvous is. A front may leave it empty, for all its addresses
    port: int
    node: int | None = None  # this host's place, if it has one in mind
    starter: str = ""  # with which this process, the front, starts an agent on each of `hosts`
    hosts: tuple[Host, ...] = ()  # where they are known beforehand
    job_id: str | None = None  # the scheduler's

    @property
    def is_elastic(self) -> bool:
        return self.least < self.most

    @property
    def own_address(self) -> str:
        """Where one of Paddle's lists gives it."""
        return self.hosts[self.node].name if self.hosts and self.node is not None else ""


def read_cluster(settings: Settings, environ: Mapping[str, str]) -> Cluster | None:
    """None for a job on this host alone."""
    listing = [settings.sources.get(name, "") for name in ("hosts", "hostfile", "ips", "servers")]
    if settings.sources.get("nnodes") in ("--standalone", "--nnodes 1") and not any(
        source.startswith("--") for source in listing
    ):
        return None  # whatever variables say
    if settings.get("hosts") and settings.get("hostfile"):
        raise ValueError("--hosts and --hostfile both list the hosts; give only one")
    if hosts := settings.get("hosts") or (
        settings.get("hostfile") and read_hostfile(settings.get("hostfile"))
    ):
        return _fronted(settings, "ssh", hosts)
    if len(listed := _listed_addresses(settings)) > 1:
        return _among(settings, listed)
    if settings.get("nnodes") == (1, 1):
        _check_alone(settings)
        return None
    by_hand = settings.get("master_addr") and settings.get("nnodes")
    if not by_hand and slurm.in_allocation(environ) and not slurm.in_step(environ):
        return _allocation(settings, environ)
    hints = _scheduler_hints(settings, environ)
    least, most = settings.get("nnodes") or hints.get("nnodes", (1, 1))
    if most == 1:
        _check_alone(settings)
        return None
    if not (master := settings.get("master_addr") or hints.get("master")):
        raise ValueError(
            f"{settings.sources['nnodes']}: the hosts need a place to meet; give each of them "
            "the same --master HOST:PORT, or start all from here with --hosts"
        )
    port = settings.get("master_port") or hints.get("port") or DEFAULT_PORT
    node = settings.get("node_rank", hints.get("node"))
    return _checked(Cluster(least, most, master, port, node, job_id=hints.get("job_id")))


def cpu_slots(environ: Mapping[str, str]) -> int:
    """The ranks of a job on one host with no accelerator, unless it says otherwise."""
    whole = slurm.in_allocation(environ) and not slurm.in_step(environ)
    tasks = slurm.tasks(environ, "SLURM_TASKS_PER_NODE") if whole else []
    return min(tasks[0], values.MAX_RANKS) if len(tasks) == 1 else 1


def _check_alone(settings: Settings) -> None:
    if settings.get("node_rank"):
        raise ValueError(f"{settings.sources['node_rank']}: the job has one host; pass --nnodes")


def _checked(cluster: Cluster) -> Cluster:
    if cluster.node is not None and cluster.node >= cluster.most:
        raise ValueError(
            f"this is node {cluster.node} of {counted(cluster.most, 'host')}, which count from 0; "
            "lower --node-rank, or raise --nnodes"
        )
    return cluster


def _fronted(settings: Settings, starter: str, hosts: Sequence[Host]) -> Cluster:
    least, most = settings.get("nnodes", (len(hosts), len(hosts)))
    if least > len(hosts):
        raise ValueError(
            f"{settings.sources['nnodes']}: there {'are' if hosts[1:] else 'is'} only "
            f"{counted(len(hosts), 'host')} to start on; add some, or drop it"
        )
    for setting in {"node_rank", "address", "ips", "servers", "trainers"} & settings.sources.keys():
        if settings.get(setting):
            raise ValueError(
                f"{settings.sources[setting]} is about one host, and this starts all; drop it"
            )
    master, port = settings.get("master_addr", ""), settings.get("master_port", 0)
    return Cluster(least, min(most, len(hosts)), master, port, None, starter, tuple(hosts[:most]))


def _allocation(settings: Settings, environ: Mapping[str, str]) -> Cluster | None:
    names = slurm.nodes(environ, "SLURM_JOB_NODELIST")
    if names == [environ.get("SLURMD_NODENAME")] and not settings.get("nnodes"):
        return None
    tasks = [*slurm.tasks(environ, "SLURM_TASKS_PER_NODE"), *[1] * len(names)]
    cluster = _fronted(settings, "slurm", list(map(Host, names, tasks)))
    return cluster._replace(job_id=f"slurm-{environ['SLURM_JOB_ID']}")


def _listed_addresses(settings: Settings) -> list[str]:
    """Paddle's lists name every host, and all hosts get the same command."""
    if settings.get("ips"):
        return list(settings.get("ips"))
    endpoints = [*settings.get("trainers", ()), *settings.get("servers", ())]
    listed = list(dict.fromkeys(address for address, _ in endpoints))
    if len(listed) > 1 and not settings.get("address"):
        from oarlock.env.addresses import is_local

        return [] if all(map(is_local, listed)) else listed
    return listed


def _among(settings: Settings, listed: list[str]) -> Cluster:
    from oarlock.env.addresses import is_local

    if settings.get("nnodes", (len(listed),) * 2) != (len(listed),) * 2:
        raise ValueError(f"{settings.sources['nnodes']} disagrees with the {len(listed)} listed")
    if (node := settings.get("node_rank")) is None:
        own = settings.get("address")
        here = [n for n, each in enumerate(listed) if (each == own if own else is_local(each))]
        if len(here) != 1:
            raise ValueError(
                f"this host has {'several' if here else 'none'} of the addresses "
                f"{', '.join(listed[:8])}; say which it is with --host or --node-rank"
            )
        node = here[0]
    master, port = settings.get("master_addr", listed[0]), settings.get("master_port")
    hosts = tuple(Host(name, 0) for name in listed)
    return _checked(Cluster(len(hosts), len(hosts), master, port or DEFAULT_PORT, node, "", hosts))


def _scheduler_hints(settings: Settings, environ: Mapping[str, str]) -> dict[str, Any]:
    def read(name: str, parse: Any) -> Any:
        try:
            return parse(environ[name]) if environ.get(name) else None
        except ValueError as error:
            raise ValueError(f"{name}={environ[name]!r}: {error}") from None

    index = values.integer(0, values.MAX_HOSTS - 1)
    if slurm.in_step(environ):
        names = slurm.nodes(environ, "SLURM_STEP_NODELIST")
        if len(names) == 1 or settings.get("nnodes", (len(names),))[-1] != len(names):
            return {}
        if max(slurm.tasks(environ, "SLURM_STEP_TASKS_PER_NODE"), default=1) > 1:
            raise ValueError(
                "srun has started several launchers on one node; give it --ntasks-per-node=1, "
                "or drop srun, as oarlock launch uses the whole allocation by itself"
            )
        if settings.get("node_rank") == 0 and read("SLURM_NODEID", index):
            raise ValueError(
                "every node has --node-rank 0, as the shell filled in $SLURM_NODEID before srun "
                "ran; drop the flag"
            )
        return {
            "nnodes": (len(names), len(names)),
            "node": read("SLURM_NODEID", index),
            "master": names[0],
            "port": None if settings.get("master_addr") else slurm.step_port(environ),
            "job_id": slurm.step_name(environ),
        }
    if "KUBERNETES_SERVICE_HOST" not in environ or environ.keys() & {PLANNED, "LOCAL_RANK"}:
        return {}
    # An Indexed Job; or a PyTorchJob, whose RANK and WORLD_SIZE count pods.
    return {
        "nnodes": (environ.get("MASTER_ADDR") and read("WORLD_SIZE", values.host_counts)) or (1, 1),
        "node": read(
            "JOB_COMPLETION_INDEX" if "JOB_COMPLETION_INDEX" in environ else "RANK", index
        ),
        "master": read("MASTER_ADDR", values.host),
        "port": read("MASTER_PORT", values.port),
    }
