"""Asks SLURM which GPUs a job has on each of its nodes. GRES is SLURM's word for such resources.

No variable says this. `--gpus=6` may give two nodes 4 and 2, and `--exclusive` gives a job all of
a node's GPUs, however few it asked for.
"""

import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Mapping

from oarlock.env import slurm
from oarlock.errors import MachineError
from oarlock.text import printable

_PATIENCE = 60  # seconds
# This matches `gpu:2(IDX:0-1)`, `gpu:a100:2(IDX:0,2)` and `bandwidth:lustre(CNT:4)`.
_RESOURCE = re.compile(r"([^:(),]+)(?::([^:(),]+))??(?::([0-9]+)\([^)]*\)|\(CNT:([0-9]+)\))")
# SLURM hands out fractions of a GPU under these names.
_FRACTIONS = {"mps", "shard"}


def ask_or_warn(environ: Mapping[str, str]) -> tuple[dict[str, slurm.Gpus], list[str]]:
    """Return the job's GPUs by node, or else a warning if the steps cannot do without them."""
    try:
        return ask(environ), []
    except MachineError as error:
        if _is_request_enough(environ):
            return {}, []
        warning = (
            f"warning: {error.problem}, so a node's ranks may not get all of its GPUs; "
            "ask SLURM for them with --gpus-per-node, which needs no scontrol"
        )
        return {}, [printable(warning)]


def _is_request_enough(environ: Mapping[str, str]) -> bool:
    """Say whether a step of one task gets its node's GPUs by inheriting the job's request."""
    tasks_by_node = slurm.tasks(environ, "SLURM_TASKS_PER_NODE")
    if "SLURM_GPUS" in environ:
        return len(tasks_by_node) == 1
    if "SLURM_GPUS_PER_TASK" in environ or "gpu" in environ.get("SLURM_TRES_PER_TASK", ""):
        return set(tasks_by_node) == {1}
    return "SLURM_NTASKS_PER_GPU" not in environ


def ask(environ: Mapping[str, str]) -> dict[str, slurm.Gpus]:
    """Return the job's GPUs by node. Raises MachineError if scontrol does not tell."""
    job_id = environ["SLURM_JOB_ID"]
    program = shutil.which("scontrol", path=environ.get("PATH", ""))
    if not program:
        raise MachineError("scontrol is not on PATH")
    command = [program, "--details", "show", "job", job_id]
    try:
        done = subprocess.run(
            command,
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise MachineError(f"scontrol failed ({error})") from None
    found = parse(done.stdout, job_id)
    if not found:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise MachineError(f"scontrol did not list the job's nodes ({last_line or 'no error'})")
    return found


def parse(text: str, job_id: str) -> dict[str, slurm.Gpus]:
    """Read the output of `scontrol --details show job`."""
    # For the id of a job array or of a heterogeneous job, scontrol shows all of its jobs.
    jobs = re.split(r"^JobId=", text, flags=re.MULTILINE)
    own = next((job for job in jobs if job.startswith(f"{job_id} ")), "")
    requests = " ".join(re.findall(r"^ +TresPer\w+=(\S+)", own, re.MULTILINE))
    requested = set(re.split(r"[ ,:/=]", requests))
    found: dict[str, slurm.Gpus] = {}
    for nodes, resources in re.findall(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", own, re.MULTILINE):
        found |= dict.fromkeys(slurm.expand(nodes), _gpus(resources, requested))
    return found


def _gpus(resources: str, requested: set[str]) -> slurm.Gpus:
    """Describe one node. `requested` holds the names and types that the job's request spells out.

    A step that names no GRES inherits the job's request, so with `--gpus-per-task=1` an agent would
    get one GPU. A step that names any gets only those, so the other resources are named too.
    """
    by_type: Counter[str] = Counter()
    others: Counter[str] = Counter()
    for name, gres_type, devices, units in _RESOURCE.findall(resources):
        if name == "gpu":
            by_type[gres_type] += int(devices or units)
        elif name in requested:
            others[name] += int(devices or units)
    count = by_type.total()
    if not count or requested & _FRACTIONS:  # The step then inherits the request.
        return slurm.Gpus()

    # SLURM refuses a count per node where the nodes differ, so this is the count for the step.
    # It accepts types only if the job has named them, and needs them if the job has named several.
    options = [f"--gpus={count}"]
    if len(by_type) > 1 and requested.issuperset(by_type):
        options = [f"--gpus={_listed(by_type)}"]
    if others.total():
        options.append(f"--gres={_listed(others)}")
    return slurm.Gpus(count, tuple(options))


def _listed(amounts: Counter[str]) -> str:
    return ",".join(f"{name}:{amount}" for name, amount in amounts.items() if amount)
