"""The starters: the commands, ssh and srun, with which a remote launcher runs an agent on a host.

Each command reads its LaunchRequest from stdin.
"""

import enum
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from oarlock import paths
from oarlock.env.kinds import ACCELERATORS
from oarlock.env.spec import Spec

AGENT = paths.python_command("oarlock.launcher.remote_entry")

# These variables describe one host, or one login on it, so they do not travel over ssh.
_ACCOUNT = "HOME HOSTNAME LOGNAME USER SHELL MAIL DISPLAY XAUTHORITY KRB5CCNAME TMPDIR SHLVL _"
_PER_HOST = {*_ACCOUNT.split(), *(kind.mask for kind in ACCELERATORS)}
_PER_LOGIN = ("SSH_", "XDG_", "DBUS_", "TMUX", "SLURM")
# srun reads these as options, after SLURM_ or SRUN_. They would give an agent only a part of what
# the job has on its node, or ask for more than it has there.
_SIZES_A_STEP = re.compile(
    r"(SLURM|SRUN)_((CPUS|GPUS|TRES|MEM|NTASKS)_PER_\w+|GPUS|(GPU|TRES)_BIND|DISTRIBUTION"
    r"|EXACT|EXCLUSIVE)"
)
_OF_THE_ALLOCATION = [
    f"SLURM_{name}"
    for name in ("NNODES", "JOB_NUM_NODES", "NTASKS", "NPROCS", "TASKS_PER_NODE", "NODELIST")
]
_OTHER_STEPS = 10  # A step that may not overlap waits this many seconds for others to end.

# ssh prints one of these if a server hangs up, or is too busy to greet it in time.
_DROPPED = re.compile(r"_exchange_identification|Connection (closed|reset) by|banner exchange")
# A server or a jump host also hangs up after these errors, which would only recur.
_FINAL = re.compile(r"denied|expired|Host key|open failed|Could not resolve|connect to host")


class Step(enum.Enum):
    """The ways to start a node's SLURM step, in the order in which they are tried.

    A step that overlaps neither waits for the job's other steps nor holds them up. But before
    26.05.3, SLURM may give it too few GPUs if some are on a socket where the job has no CPU.
    """

    OVERLAPPING = enum.auto()  # The agent declines if the step lacks GPUs.
    ALONE = enum.auto()  # SLURM refuses this while other steps use the node.
    LAST_RESORT = enum.auto()  # It overlaps, and the agent only warns if it lacks GPUs.


class Command(NamedTuple):
    words: list[str]
    environ: Mapping[str, str]
    # The command does not pass these variables on, so the agent sets them itself.
    agent_environ: Mapping[str, str]


def ssh(spec: Spec, host: str, folder: str) -> Command:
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


def srun(spec: Spec, node_rank: int, step: Step) -> Command:
    """Each node gets a step of its own, so that it can fail and be started again by itself."""
    assert spec.cluster
    for_srun = {}
    carried = {}
    for name, value in spec.environ.items():
        sizes_a_step = _SIZES_A_STEP.fullmatch(name)
        if not sizes_a_step:
            for_srun[name] = value
        # The ranks should see their whole allocation, and not a step of one node.
        if sizes_a_step or name in _OF_THE_ALLOCATION:
            carried[name] = value
    carried["SLURM_NODEID"] = str(node_rank)
    carried["SLURM_PROCID"] = str(node_rank)
    options = ["--nodes=1", "--ntasks=1", "--whole", "--cpu-bind=none", "--mpi=none", "--quiet"]
    options += spec.cluster.gpus[node_rank].options
    if step is Step.ALONE:
        options.append(f"--immediate={_OTHER_STEPS}")
    else:
        options.append("--overlap")
    host = spec.cluster.hosts[node_rank].name
    words = ["srun", *options, "--export=ALL", f"--nodelist={host}", *AGENT]
    return Command(words, for_srun, carried)


def was_dropped(errors: str) -> bool:
    """Say whether ssh's errors show a server that may only have been too busy for the login."""
    return bool(_DROPPED.search(errors)) and not _FINAL.search(errors)


def telling_line(lines: Sequence[str]) -> str:
    """Pick the line of a starter's stderr that says best why its agent did not start."""
    # srun's notices may be about anything, and after an agent's own error it adds one of its own.
    not_sruns = [line for line in lines if not line.startswith("srun: ")]
    sruns_errors = [line for line in lines if line.startswith(("srun: error:", "srun: fatal:"))]
    return "".join((not_sruns or sruns_errors or lines)[-1:])
