"""Plans a job that is not going to start, without contacting any other host."""

from oarlock.env import ports
from oarlock.env.cluster import Cluster
from oarlock.env.kinds import GPU
from oarlock.env.plan import RankPlan, numbering, plan
from oarlock.env.spec import Member, Spec
from oarlock.errors import SettingError


def preview(spec: Spec, only: int | None = None) -> tuple[list[Member], list[RankPlan]]:
    """Return the job's hosts, and the plans of its ranks.

    With `only`, just that rank is planned. Otherwise a host that knows its node rank plans its own
    ranks, and any other host plans them all.
    """
    members = _expected_members(spec)
    node = None
    if only is not None:
        node = node_of(only, members)
    elif spec.cluster:
        node = spec.cluster.node
    # A chosen port is not checked: another rank, started by hand, may rightly be using it.
    with ports.reserved(spec, check=False) as job_ports:
        if spec.cluster:
            spec = spec._replace(master_addr=_address_of_rank_0(members))
            # Each host will find its own free ports, so those are shown as 0.
            listed = [port or 0 for member in members for _, port in member.endpoints]
            job_ports = job_ports._replace(endpoints=tuple(listed))
        ranks = plan(spec, members, job_ports, attempt=0, only=node)
    if only is not None:
        ranks = [each for each in ranks if each.rank == only]
    return members, ranks


def node_of(rank: int, members: list[Member]) -> int:
    """Return the index of the host that runs a rank."""
    count = sum(member.nprocs for member in members)
    if not 0 <= rank < count:
        problem = f"--rank {rank}: the job has ranks 0 to {count - 1}"
        raise SettingError(problem, "choose one, or raise -n", "rank", ("-n",))
    return next(node for node, numbers in enumerate(numbering(members)) if rank in numbers)


def _address_of_rank_0(members: list[Member]) -> str:
    return next((member.address for member in members if member.nprocs), "")


def _expected_members(spec: Spec) -> list[Member]:
    """Guess the job's hosts, by taking the other hosts to be like this one."""
    own = spec.host
    cluster = spec.cluster
    if not cluster:
        return [own]
    if not cluster.starter:
        return [own._replace(name=name, address=name) for name in _expected_names(cluster)]
    members = []
    for node, host in enumerate(cluster.hosts):
        # This follows the agents: -n comes first, and under SLURM devices come before slots.
        nprocs = own.nprocs
        if not nprocs and cluster.starter == "slurm":
            nprocs = _expected_devices(spec, cluster.gpus[node].total)
        members.append(
            own._replace(name=host.label, address=host.label, nprocs=nprocs or host.slots)
        )
    return members


def _expected_devices(spec: Spec, gpus_from_slurm: int) -> int:
    """Unless the user has chosen the devices, a node's GPUs count for more than this host's."""
    inventory = spec.host.inventory
    if "devices" in spec.sources or ("device" in spec.sources and inventory.kind != GPU):
        return len(inventory.devices)
    return gpus_from_slurm or len(inventory.devices)


def _expected_names(cluster: Cluster) -> list[str]:
    if cluster.hosts:
        return [host.label for host in cluster.hosts]
    return [cluster.master, *(f"node{node}" for node in range(1, cluster.most))]
