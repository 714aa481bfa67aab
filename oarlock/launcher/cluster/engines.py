"""The programs that start an agent on other hosts. Each gets its posting on stdin."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from oarlock.env.kinds import ACCELERATORS
from oarlock.env.spec import Spec

AGENT = sys.executable, "-m", "oarlock.launcher.cluster.posted"

# These describe one host, or one login on it.
_ACCOUNT = "HOME HOSTNAME LOGNAME USER SHELL MAIL DISPLAY XAUTHORITY KRB5CCNAME TMPDIR SHLVL _"
_PER_HOST = {*_ACCOUNT.split(), *(kind.mask for kind in ACCELERATORS)}
_PER_LOGIN = ("SSH_", "XDG_", "DBUS_", "TMUX", "SLURM")
# With these, srun would give an agent only one task's share of its node.
_PER_TASK = ("CPUS_PER_TASK", "TRES_PER_TASK", "GPUS_PER_TASK", "NTASKS_PER_", "DISTRIBUTION")


class Start(NamedTuple):
    nodes: list[int]  # positions in the job's list of hosts
    command: list[str]
    environ: Mapping[str, str]  # the command's
    carried: Mapping[str, str]  # what the agent must set, as the command does not pass it on
    repeatable: bool  # if its host is lost


def _ssh(spec: Spec) -> Iterator[Start]:
    assert spec.cluster
    own = spec.environ
    carried = {k: v for k, v in own.items() if k not in _PER_HOST and not k.startswith(_PER_LOGIN)}
    # The rest of the job never passes through a shell.
    needed = [f"{name}={own[name]}" for name in ("PYTHONPATH", "LD_LIBRARY_PATH") if name in own]
    line = f"cd {shlex.quote(os.getcwd())} && exec {shlex.join(['env', *needed, *AGENT])}"
    options = "-T", "-oBatchMode=yes", "-oServerAliveInterval=5"  # nobody could answer a prompt
    for node, host in enumerate(spec.cluster.hosts):
        if host.name in ("localhost", os.uname().nodename):
            here = {name: value for name, value in own.items() if name != "SSH_CONNECTION"}
            yield Start([node], list(AGENT), here, {}, True)
        else:
            yield Start(
                [node], [*shlex.split(spec.ssh), *options, host.name, line], own, carried, True
            )


def _slurm(spec: Spec) -> Iterator[Start]:
    assert spec.cluster
    names = [host.name for host in spec.cluster.hosts]
    command = [
        "srun",
        f"--nodes={len(names)}",
        f"--ntasks={len(names)}",
        "--ntasks-per-node=1",
        f"--nodelist={','.join(names)}",
        *["--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--input=all", "--quiet"],
        *["--kill-on-bad-exit=0", "--no-kill", "--wait=0"],  # oarlock ends the job, not srun
        *AGENT,
    ]
    environ = {
        name: value
        for name, value in spec.environ.items()
        if not (
            name.startswith(("SLURM_", "SRUN_")) and name.partition("_")[2].startswith(_PER_TASK)
        )
    }
    yield Start(list(range(len(names))), command, environ, {}, False)


ENGINES: dict[str, Callable[[Spec], Iterator[Start]]] = {"ssh": _ssh, "slurm": _slurm}
