"""The plan of a job that is not going to start, made without asking any other host."""

from oarlock.env import ports
from oarlock.env.plan import RankPlan, numbering, plan
from oarlock.env.spec import Member, Spec


def preview(spec: Spec, only: int | None = None) -> tuple[list[Member], list[RankPlan]]:
    """The job's hosts; and its ranks, or those of this host if it has a place, or `only` one."""
    members = _expected_members(spec)
    count = sum(member.nprocs for member in members)
    if only is not None and not 0 <= only < count:
        raise ValueError(
            f"--rank {only}: the job has ranks 0 to {count - 1}; choose one, or raise -n"
        )
    # A chosen port is not checked: another rank, started by hand, may rightly be using it.
    with ports.reserved(spec, check=False) as free:
        node = None
        if spec.cluster:  # each host will find its own ports
            spec = spec._replace(master_addr=next((m.address for m in members if m.nprocs), ""))
            listed = (port for member in members for _, port in member.endpoints)
            free = free._replace(endpoints=tuple(port or 0 for port in listed))
            node = spec.cluster and spec.cluster.node
        if only is not None:
            node = next(n for n, numbers in enumerate(numbering(members)) if only in numbers)
        return members, [r for r in plan(spec, members, free, 0, node) if only in (None, r.rank)]


def _expected_members(spec: Spec) -> list[Member]:
    """Other hosts are taken to be like this one."""
    own, cluster = spec.host, spec.cluster
    if not cluster:
        return [own]
    names = [host.label for host in cluster.hosts] or [cluster.master] + [
        f"node{n}" for n in range(1, cluster.most)
    ]
    members = [own._replace(name=name, address=name) for name in names]
    if not cluster.starter:
        return members
    by_device = len(own.inventory.devices) if cluster.starter == "slurm" else 0
    return [
        member._replace(nprocs=own.nprocs or by_device or host.slots)
        for member, host in zip(members, cluster.hosts, strict=True)
    ]
