"""Recognises a launcher that runs inside a rank, and says whether it leaves the ranks unconnected.

Such a launcher starts a job of its own, with new ranks. So if several ranks each run one, the
script trains as separate copies, and nothing fails.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Mapping, Sequence

from oarlock.env import values
from oarlock.env.cluster import Cluster
from oarlock.env.member import Member

_ACCELERATE = "accelerate launch"
_PADDLE = "paddle.distributed.launch"
_TORCHRUN = "torchrun"
# This maps each program or module, with its subcommand if it has one, to the launcher's name.
_LAUNCHERS = {
    "accelerate launch": _ACCELERATE,
    "accelerate-launch": _ACCELERATE,
    "accelerate.commands.accelerate_cli launch": _ACCELERATE,
    "accelerate.commands.launch": _ACCELERATE,
    "colossalai run": "colossalai run",
    "deepspeed": "deepspeed",
    "deepspeed.launcher.launch": "deepspeed",
    "deepspeed.launcher.runner": "deepspeed",
    "fabric run": "fabric run",
    "fleetrun": _PADDLE,
    "horovodrun": "horovodrun",
    "mpiexec": "mpiexec",
    "mpiexec.hydra": "mpiexec",
    "mpirun": "mpirun",
    "oarlock launch": "oarlock launch",
    "orterun": "mpirun",
    "paddle.distributed.fleet.launch": _PADDLE,
    "paddle.distributed.launch": _PADDLE,
    "prterun": "mpirun",
    "srun": "srun",
    "torch.distributed.launch": _TORCHRUN,
    "torch.distributed.run": _TORCHRUN,
    "torchrun": _TORCHRUN,
}
_COUNTS_OF_NODES = ("nnodes", "nnode", "num_nodes", "num_machines")


def warnings(
    command: Sequence[str], environ: Mapping[str, str], host: Member, cluster: Cluster | None
) -> list[str]:
    """Return the warning for a job whose own command is such a launcher, or an empty list."""
    hosts = 1
    ranks_per_host = host.nprocs
    if cluster:
        hosts = cluster.most
        if cluster.hosts and not ranks_per_host:  # Without -n, a remote launcher goes by slots.
            ranks_per_host = cluster.hosts[0].slots
    if hosts == 1 and ranks_per_host < 2:
        return []
    name = unconnected_by(command, {**environ, "PADDLE_NNODES": str(hosts)}, host)
    if not name:
        return []
    return [warning(name)]


def warning(name: str) -> str:
    return (
        f"warning: each rank runs {name}, a launcher that starts a job of its own, so the script "
        "will run as unconnected copies; give oarlock the script itself"
    )


def is_python(program: str) -> bool:
    return bool(re.fullmatch(r"python[0-9.]*t?", os.path.basename(program)))


def unconnected_by(
    command: Sequence[str], environ: Mapping[str, str], host: Member, folder: str = ""
) -> str:
    """Return the name of the launcher that a command runs, or '' if there is none to warn of.

    The command runs in `folder` on `host`, with the variables in `environ`.
    """
    program, *arguments = _without_python(command) or [""]
    program = os.path.basename(program)
    name = _LAUNCHERS.get(program) or _LAUNCHERS.get(" ".join([program, *arguments[:1]]), "")
    if not name:
        return ""
    options = _options(arguments)
    if "help" in options or "version" in options:
        return ""
    if name == _ACCELERATE:
        options = _accelerates_configuration(options, environ, folder) | options
        if _accelerate_keeps_the_rank(options, host):
            return ""
    if _is_one_of_several_nodes(name, options, environ):
        return ""
    return name


def _is_one_of_several_nodes(
    name: str, options: dict[str, str], environ: Mapping[str, str]
) -> bool:
    """Say whether the ranks' launchers will join each other, each as a node of a single job."""
    counts = [options[flag] for flag in _COUNTS_OF_NODES if flag in options]
    if name == _TORCHRUN and not counts:
        counts = [environ.get("PET_NNODES", "1")]
    if name == _PADDLE:
        counts.append(environ.get("PADDLE_NNODES", "1"))
    return "," in options.get("ips", "") or any(count not in ("1", "1:1") for count in counts)


def _without_python(command: Sequence[str]) -> list[str]:
    """Drop Python and its options, so that the script or the module comes first."""
    if not command or not is_python(command[0]):
        return list(command)
    remaining = list(command[1:])
    while remaining and remaining[0].startswith("-"):
        option = remaining.pop(0)
        if option == "-c":
            return []
        if option in ("-W", "-X"):  # These take a value.
            del remaining[:1]
    return remaining


def _options(arguments: Sequence[str]) -> dict[str, str]:
    """Read the long flags before the script. Even a switch gets the next word for its value."""
    options = {}
    for word, following in itertools.pairwise([*arguments, ""]):
        if word.endswith(".py"):
            break
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            if not equals:
                value = following
            options[name.replace("-", "_")] = value
    return options


def _accelerates_configuration(
    options: dict[str, str], environ: Mapping[str, str], folder: str
) -> dict[str, str]:
    """Return the plain settings of Accelerate's file, without the switches that are off."""
    cache = environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.path.expanduser(environ.get("HF_HOME", f"{cache}/huggingface"))
    path = options.get("config_file", f"{home}/accelerate/default_config.yaml")
    path = os.path.join(folder, path)
    text = ""
    if os.path.isfile(path):  # Reading a pipe would take its text away from Accelerate.
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            text = file.read()
    pairs = re.findall(r"""^\s*"?(\w+)"?: *['"]?(\w+)""", text, re.MULTILINE)
    return {name: value for name, value in pairs if value.lower() not in values.OFF}


def _accelerate_keeps_the_rank(options: dict[str, str], host: Member) -> bool:
    """Say whether Accelerate will start one process that goes by the rank's own variables."""
    if "cpu" in options or "use_cpu" in options:
        return True
    devices = len(host.inventory.devices)
    if not devices and host.surely_cpu:  # Without --cpu, it connects no ranks on CPU.
        return False
    starts_ranks = options.keys() & {"multi_gpu", "use_deepspeed", "use_fsdp", "distributed_type"}
    return not starts_ranks and options.get("num_processes", str(devices)) == "1"
