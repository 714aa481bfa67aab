"""Tells the user of the nodes, GPUs and CPUs that SLURM has given a job, and that it will not use.

These are warnings and not errors, because several jobs may share one allocation on purpose.
"""

import contextlib
from collections.abc import Iterator, Mapping

from oarlock.env import slurm
from oarlock.env.cluster import Cluster
from oarlock.env.kinds import CPU, GPU
from oarlock.env.member import Member, Share
from oarlock.env.settings import Settings
from oarlock.errors import MachineError, SettingError
from oarlock.text import counted, printable

_DROP_SRUN = "without srun, oarlock launch uses the whole allocation"
# Under srun, only so many nodes check their step, lest a large job flood SLURM's controller.
_CHECKING_NODES = 8


def warnings(
    settings: Settings,
    environ: Mapping[str, str],
    host: Member,
    cluster: Cluster | None,
    share: Share | None,
) -> list[str]:
    """Return the warnings that this launcher should give."""
    texts: list[str] = []
    if share:
        texts += _of_our_own_step(settings, environ, host, share.gpus)
    elif slurm.in_allocation(environ):
        with contextlib.suppress(SettingError):  # A job that needs no variable ignores bad ones.
            texts += _of_the_allocation(settings, environ, host, cluster)
    return [printable(f"warning: {text}") for text in texts]


def _of_our_own_step(
    settings: Settings, environ: Mapping[str, str], host: Member, given: int
) -> Iterator[str]:
    """Check the step that a remote launcher has started for a node with `given` GPUs."""
    gpus = slurm.count(environ, "SLURM_GPUS_ON_NODE") or given
    if gpus < given:
        yield (
            f"beside the job's other steps, SLURM gives this one only {gpus} of the {given} GPUs "
            f"on {host.name}; end those steps, or ask for CPUs on every socket"
        )
    yield from _invisible_gpus(settings, host, min(gpus, given))


def _of_the_allocation(
    settings: Settings, environ: Mapping[str, str], host: Member, cluster: Cluster | None
) -> Iterator[str]:
    if not cluster and _launchers_on_the_only_node(environ) > 1:
        if environ.get("SLURM_LOCALID") == "0":
            launchers = _launchers_on_the_only_node(environ)
            yield f"srun has started {launchers} launchers, each with its own job; {_DROP_SRUN}"
        return
    if not cluster or not cluster.node:  # It is enough that the first host says this.
        yield from _unused_nodes(settings, environ, host, cluster)
    if cluster and cluster.starter:
        yield from _gpus_without_ranks(settings, host, [gpus.total for gpus in cluster.gpus])
    else:
        yield from _of_this_node(settings, environ, host)
    tasks_per_gpu = environ.get("SLURM_NTASKS_PER_GPU", "1")
    if tasks_per_gpu != "1" and "nprocs" not in settings.sources:
        yield (
            f"each GPU gets one rank, though SLURM has {tasks_per_gpu} tasks for it; "
            "for more, pass -n and --share-devices"
        )


def _launchers_on_the_only_node(environ: Mapping[str, str]) -> int:
    tasks_by_node = slurm.tasks(environ, "SLURM_STEP_TASKS_PER_NODE")
    if slurm.in_step(environ) and len(tasks_by_node) == 1:
        return tasks_by_node[0]
    return 1


def _unused_nodes(
    settings: Settings, environ: Mapping[str, str], host: Member, cluster: Cluster | None
) -> Iterator[str]:
    # A heterogeneous job has one such variable for each of its components.
    lists = [name for name in environ if name.startswith("SLURM_JOB_NODELIST")]
    given = {node for variable in lists for node in slurm.nodes(environ, variable)}
    if cluster:
        used = cluster.most
    elif "SLURMD_NODENAME" in environ or host.name.partition(".")[0] in given:
        used = 1
    else:
        used = 0  # This is the login node, where salloc has started its shell.
    if used >= len(given):
        return
    why = _DROP_SRUN
    for setting in "nnodes", "hosts", "hostfile", "ips":
        if setting in settings.sources:
            why = f"that is because of {settings.sources[setting]}"
    nodes = counted(len(given), "node")
    yield f"this job uses {used} of the {nodes} that SLURM has given it; {why}"


def _of_this_node(settings: Settings, environ: Mapping[str, str], host: Member) -> Iterator[str]:
    gpus = slurm.count(environ, "SLURM_GPUS_ON_NODE")
    if "SLURM_STEP_ID" in environ and slurm.count(environ, "SLURM_NODEID") < _CHECKING_NODES:
        yield from _withheld_from_the_step(environ, gpus)
    yield from _invisible_gpus(settings, host, gpus)
    yield from _gpus_without_ranks(settings, host, [gpus])


def _withheld_from_the_step(environ: Mapping[str, str], gpus: int) -> Iterator[str]:
    """Compare what the user's srun has got on this node with what the allocation has there."""
    node = environ.get("SLURMD_NODENAME", "")
    names = slurm.nodes(environ, "SLURM_JOB_NODELIST")
    cpus_by_node = dict(zip(names, slurm.tasks(environ, "SLURM_JOB_CPUS_PER_NODE"), strict=False))
    cpus = slurm.count(environ, "SLURM_CPUS_ON_NODE")
    parts = []
    if gpus and "SLURM_HET_SIZE" not in environ:  # There, the job's id is the first component's.
        from oarlock.env import gres

        with contextlib.suppress(MachineError):  # A container may have no scontrol.
            given = gres.ask(environ).get(node, slurm.Gpus()).total
            if gpus < given:
                parts.append(f"{gpus} of the {given} GPUs")
    if 0 < cpus < cpus_by_node.get(node, 0):
        parts.append(f"{cpus} of the {cpus_by_node[node]} CPUs")
    if parts:
        yield f"this step has only {' and '.join(parts)} that the job has on {node}; {_DROP_SRUN}"


def _invisible_gpus(settings: Settings, host: Member, given: int) -> Iterator[str]:
    """Warn of GPUs that oarlock cannot find, such as AMD's or those that a mask hides."""
    if settings.get("device") == CPU or settings.get("devices"):
        return
    visible = len(host.inventory.devices)
    if not visible and not host.surely_cpu:
        if host.nprocs < given:
            yield (
                f"SLURM has given this node {given} GPUs of a kind that oarlock cannot count, and "
                f"it runs {counted(host.nprocs, 'rank')}; pass -n {given}"
            )
    elif visible < given:
        yield (
            f"SLURM has given this node {counted(given, 'GPU')}, but oarlock finds {visible} "
            f"({host.inventory.why}); check {GPU.mask} and nvidia-smi"
        )


def _gpus_without_ranks(settings: Settings, host: Member, given: list[int]) -> Iterator[str]:
    """Warn of an option that leaves GPUs idle. `given` has their number on each node."""
    if settings.get("device") == CPU:
        setting, ranks = "device", 0
    elif settings.get("devices"):
        setting, ranks = "devices", len(settings.get("devices"))
    elif isinstance(settings.get("nprocs"), int):
        setting, ranks = "nprocs", host.nprocs
    else:
        return
    used = sum(min(count, ranks) for count in given)
    if used < sum(given):
        yield (
            f"this job has ranks on {used} of the {counted(sum(given), 'GPU')} that SLURM has "
            f"given it; that is because of {settings.sources[setting]}"
        )
