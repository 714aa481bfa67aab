"""The starters: the commands, ssh and srun, with which a remote launcher runs an agent on a host.

Each command reads its LaunchRequest from stdin.
"""

import os
import shlex
from collections.abc import Callable, Mapping
from typing import NamedTuple

from oarlock import paths
from oarlock.env.kinds import ACCELERATORS
from oarlock.env.spec import Spec

AGENT = paths.python_command("oarlock.launcher.remote_entry")

# These variables describe one host, or one login on it, so they do not travel over ssh.
_ACCOUNT = "HOME HOSTNAME LOGNAME USER SHELL MAIL DISPLAY XAUTHORITY KRB5CCNAME TMPDIR SHLVL _"
_PER_HOST = {*_ACCOUNT.split(), *(kind.mask for kind in ACCELERATORS)}
_PER_LOGIN = ("SSH_", "XDG_", "DBUS_", "TMUX", "SLURM")
# With these variables, srun would give an agent only one task's share of its node.
_PER_TASK = ("CPUS_PER_TASK", "TRES_PER_TASK", "GPUS_PER_TASK", "NTASKS_PER_", "DISTRIBUTION")
_OF_THE_ALLOCATION = [
    f"SLURM_{name}"
    for name in ("NNODES", "JOB_NUM_NODES", "NTASKS", "NPROCS", "TASKS_PER_NODE", "NODELIST")
]


class Command(NamedTuple):
    words: list[str]
    environ: Mapping[str, str]
    # The command does not pass these variables on, so the agent sets them itself.
    agent_environ: Mapping[str, str]


def _ssh(spec: Spec, node_rank: int, host: str, folder: str) -> Command:
    environ = spec.environ
    if host in ("localhost", os.uname().nodename):
        # From SSH_CONNECTION the agent would conclude that the hub is where the user logged in.
        local = {name: value for name, value in environ.items() if name != "SSH_CONNECTION"}
        return Command(list(AGENT), local, {})
    carried = {}
    for name, value in environ.items():
        if name not in _PER_HOST and not name.startswith(_PER_LOGIN):
            carried[name] = value
    # Only what Python needs to start passes through the remote shell. The rest comes on stdin.
    needed = [f"{k}={environ[k]}" for k in ("PYTHONPATH", "LD_LIBRARY_PATH") if k in environ]
    line = f"cd {shlex.quote(folder)} && exec {shlex.join(['env', *needed, *AGENT])}"
    # BatchMode turns a prompt, which nobody could answer, into an error.
    options = "-T", "-oBatchMode=yes", "-oServerAliveInterval=5"
    return Command([*spec.ssh, *options, host, line], environ, carried)


def _slurm(spec: Spec, node_rank: int, host: str, folder: str) -> Command:
    """Each node gets a step of its own, so that it can fail and be started again by itself."""
    for_srun = {}
    carried = {}
    for name, value in spec.environ.items():
        prefix, _, rest = name.partition("_")
        is_per_task = prefix in ("SLURM", "SRUN") and rest.startswith(_PER_TASK)
        if not is_per_task:
            for_srun[name] = value
        # The ranks should see their whole allocation, and not a step of one node.
        if is_per_task or name in _OF_THE_ALLOCATION:
            carried[name] = value
    carried["SLURM_NODEID"] = str(node_rank)
    carried["SLURM_PROCID"] = str(node_rank)
    options = "--nodes=1", "--ntasks=1", "--overlap", "--cpu-bind=none", "--mpi=none", "--quiet"
    words = ["srun", *options, "--export=ALL", f"--nodelist={host}", *AGENT]
    return Command(words, for_srun, carried)


STARTERS: dict[str, Callable[[Spec, int, str, str], Command]] = {"ssh": _ssh, "slurm": _slurm}
