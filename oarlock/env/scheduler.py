"""Reads what srun or Kubernetes says about a job for which it starts a launcher on each host."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from oarlock.env import slurm, values
from oarlock.env.inherited import PLANNED
from oarlock.env.settings import Settings
from oarlock.errors import SettingError

T = TypeVar("T")

_node_rank = values.integer(0, values.MAX_HOSTS - 1)


class SchedulerHints(NamedTuple):
    """The scheduler's values for settings that the user may leave out."""

    nnodes: tuple[int, int] = (1, 1)  # the least and the most hosts
    node: int | None = None
    master: str | None = None
    port: int | None = None
    job_id: str | None = None


def read_hints(settings: Settings, environ: Mapping[str, str]) -> SchedulerHints:
    """Return the scheduler's hints. Without a scheduler they describe a job on one host."""
    if slurm.in_step(environ):
        return _from_srun(settings, environ)
    is_in_a_rank = PLANNED in environ or "LOCAL_RANK" in environ
    if "KUBERNETES_SERVICE_HOST" in environ and not is_in_a_rank:
        return _from_kubernetes(environ)
    return SchedulerHints()


def _from_srun(settings: Settings, environ: Mapping[str, str]) -> SchedulerHints:
    names = slurm.nodes(environ, "SLURM_STEP_NODELIST")
    whole_step = (len(names), len(names))
    _, most = settings.get("nnodes", whole_step)
    if len(names) == 1 or most != len(names):
        return SchedulerHints()
    if max(slurm.tasks(environ, "SLURM_STEP_TASKS_PER_NODE"), default=1) > 1:
        raise SettingError(
            "srun has started several launchers on one node",
            "give it --ntasks-per-node=1 and ask for GPUs by node, or drop srun and use sbatch or "
            "salloc, where oarlock launch uses the whole allocation by itself",
        )
    node = _read(environ, "SLURM_NODEID", _node_rank)
    if settings.get("node_rank") == 0 and node and not settings.is_dynamic:
        raise SettingError(
            "every node has --node-rank 0, as the shell filled in $SLURM_NODEID before srun ran",
            "drop the flag",
            option="node-rank",
            flags=("--node-rank",),
        )
    port = None
    if not settings.get("master_addr"):
        port = slurm.step_port(environ)
    return SchedulerHints(whole_step, node, names[0], port, slurm.step_name(environ))


def _from_kubernetes(environ: Mapping[str, str]) -> SchedulerHints:
    """Read the variables of an Indexed Job, or of a PyTorchJob.

    In a PyTorchJob, RANK and WORLD_SIZE count pods and not ranks.
    """
    nnodes = None
    if environ.get("MASTER_ADDR"):
        nnodes = _read(environ, "WORLD_SIZE", values.host_counts)
    node_variable = "RANK"
    if "JOB_COMPLETION_INDEX" in environ:
        node_variable = "JOB_COMPLETION_INDEX"
    return SchedulerHints(
        nnodes=nnodes or (1, 1),
        node=_read(environ, node_variable, _node_rank),
        master=_read(environ, "MASTER_ADDR", values.host),
        port=_read(environ, "MASTER_PORT", values.port),
    )


def _read(environ: Mapping[str, str], variable: str, parse: Callable[[str], T]) -> T | None:
    """Parse a variable, or return None if it is unset or empty."""
    text = environ.get(variable)
    if not text:
        return None
    try:
        return parse(text)
    except SettingError as error:
        raise error.within(f"{variable}={text!r}") from None
