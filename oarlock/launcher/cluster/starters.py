"""The programs that start an agent on other hosts. Each gets its posting on stdin."""

import os
import shlex
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

from oarlock.env.kinds import ACCELERATORS
from oarlock.env.spec import Spec

AGENT = sys.executable, "-m", "oarlock.launcher.cluster.entry"

# These describe one host, or one login on it.
_ACCOUNT = "HOME HOSTNAME LOGNAME USER SHELL MAIL DISPLAY XAUTHORITY KRB5CCNAME TMPDIR SHLVL _"
_PER_HOST = {*_ACCOUNT.split(), *(kind.mask for kind in ACCELERATORS)}
_PER_LOGIN = ("SSH_", "XDG_", "DBUS_", "TMUX", "SLURM")
# With these, srun would give an agent only one task's share of its node.
_PER_TASK = ("CPUS_PER_TASK", "TRES_PER_TASK", "GPUS_PER_TASK", "NTASKS_PER_", "DISTRIBUTION")
_OF_THE_ALLOCATION = [
    f"SLURM_{name}"
    for name in ("NNODES", "JOB_NUM_NODES", "NTASKS", "NPROCS", "TASKS_PER_NODE", "NODELIST")
]


class Start(NamedTuple):
    command: list[str]
    environ: Mapping[str, str]  # the command's
    carried: Mapping[str, str]  # what the agent must set, as the command does not pass it on


def _ssh(spec: Spec, node: int, host: str) -> Start:
    own = spec.environ
    if host in ("localhost", os.uname().nodename):
        return Start(list(AGENT), {k: v for k, v in own.items() if k != "SSH_CONNECTION"}, {})
    carried = {k: v for k, v in own.items() if k not in _PER_HOST and not k.startswith(_PER_LOGIN)}
    # The rest of the job never passes through a shell.
    needed = [f"{name}={own[name]}" for name in ("PYTHONPATH", "LD_LIBRARY_PATH") if name in own]
    line = f"cd {shlex.quote(os.getcwd())} && exec {shlex.join(['env', *needed, *AGENT])}"
    options = "-T", "-oBatchMode=yes", "-oServerAliveInterval=5"  # nobody could answer a prompt
    return Start([*spec.ssh, *options, host, line], own, carried)


def _slurm(spec: Spec, node: int, host: str) -> Start:
    """A step for each node, so that each can fail, and be started again, by itself."""
    own = spec.environ
    per_task = {
        name
        for name in own
        if name.startswith(("SLURM_", "SRUN_")) and name.partition("_")[2].startswith(_PER_TASK)
    }
    # Ranks should see their allocation, and not a step of one node.
    carried = {name: own[name] for name in own.keys() & {*per_task, *_OF_THE_ALLOCATION}}
    carried |= dict.fromkeys(["SLURM_NODEID", "SLURM_PROCID"], str(node))
    options = "--nodes=1", "--ntasks=1", "--overlap", "--cpu-bind=none", "--mpi=none", "--quiet"
    command = ["srun", *options, "--export=ALL", f"--nodelist={host}", *AGENT]
    return Start(command, {k: v for k, v in own.items() if k not in per_task}, carried)


STARTERS: dict[str, Callable[[Spec, int, str], Start]] = {"ssh": _ssh, "slurm": _slurm}
