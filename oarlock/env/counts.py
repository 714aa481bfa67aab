"""Reconciles the two ways to count ranks: -n is for each host, and mpirun's -np is a total."""

import re

from oarlock.env.cluster import Cluster
from oarlock.env.member import Share
from oarlock.env.settings import Settings
from oarlock.env.values import MAX_RANKS
from oarlock.text import counted


def fit_counts(settings: Settings, cluster: Cluster | None, share: Share | None) -> None:
    """Turn -np into a count for each host, or warn of an -n that was probably meant as a total."""
    total, each = settings.get("total_ranks"), settings.get("nprocs")
    if total is None:
        if cluster and isinstance(each, int):
            _warn_of_too_few_slots(settings, cluster, each)
        return
    if share and share.binding:  # The remote launcher has found that the slots add up.
        return
    source = settings.sources["total_ranks"]
    hosts = 1
    if cluster:
        hosts = cluster.most
        if cluster.is_elastic:
            raise source.error("an elastic job has no fixed total", "give each host's count by -n")
    if each is not None:
        if each != total / hosts:
            fix = f"the job has {counted(hosts, 'host')}, and -np counts the ranks of all"
            raise source.conflict(settings.sources["nprocs"], fix)
    elif cluster and cluster.starter == "ssh":
        slots = sum(host.slots for host in cluster.hosts[:hosts])
        if slots != total:
            fix = "drop it to use them all, or give each host's count by -n"
            raise source.error(f"the hosts have {counted(slots, 'slot')}", fix)
    elif total % hosts:
        raise source.error(
            f"{hosts} hosts cannot share that evenly", "give each host's count by -n"
        )
    elif total // hosts > MAX_RANKS:
        raise source.error(f"that is more than a host's limit of {MAX_RANKS}", "add hosts")
    else:
        settings.derive("nprocs", total // hosts, source)


def _warn_of_too_few_slots(settings: Settings, cluster: Cluster, each: int) -> None:
    # A host that is listed without a count has one slot, but its user has set no limit.
    has_counts = any(host.slots > 1 for host in cluster.hosts)
    if "hosts" in settings.sources:
        has_counts = has_counts or bool(re.search(r":1\b", settings.sources["hosts"].text or ""))
    short = [host for host in cluster.hosts if host.slots < each]
    if cluster.starter and has_counts and short:
        settings.notes.append(
            f"warning: {settings.sources['nprocs']} starts that many ranks on each host, "
            f"{each * cluster.most} in all, but {short[0].label} has "
            f"{counted(short[0].slots, 'slot')}; mpirun's total is -np here, or drop the count"
        )
