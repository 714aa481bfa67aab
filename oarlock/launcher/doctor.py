"""Checks of this machine, each with the fix for what it finds."""

import contextlib
import glob
import os
import platform
import resource
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from importlib import metadata
from importlib.util import find_spec
from typing import NamedTuple

import oarlock
from oarlock import linux
from oarlock.env import devices, ports
from oarlock.env.cluster import read_cluster
from oarlock.env.inherited import stale_names
from oarlock.env.kinds import GPU
from oarlock.env.settings import VARIABLES, Settings
from oarlock.env.values import LOOPBACK, MAX_RANKS
from oarlock.launcher.base import sockets
from oarlock.text import counted

OK, WARNING, PROBLEM = "ok", "warning", "problem"

_FRAMEWORKS = (
    "numpy",
    "torch",
    "paddlepaddle",
    "paddlepaddle-gpu",
    "jax",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "nvidia-nccl-cu12",
    "nvidia-nccl-cu13",
    "accelerate",
    "lightning",
)

Result = tuple[str, str, str]  # a level, what was found, and the fix


class Finding(NamedTuple):
    subject: str
    level: str
    text: str
    fix: str


def examine() -> list[Finding]:
    checks: dict[str, Callable[[], Result]] = {
        "versions": _versions,
        "C kernel": _kernel,
        "frameworks": _frameworks,
        "cores": _cores,
        "devices": _devices,
        "NCCL": _nccl,
        "open files": _open_files,
        "/dev/shm": _shared_memory,
        "sockets": _sockets,
        "settings": _settings,
        "self-test": _self_test,
    }
    findings = []
    for subject, check in checks.items():
        try:
            findings.append(Finding(subject, *check()))
        except (ValueError, RuntimeError) as error:  # these end with their fix
            text, _, fix = str(error).partition("; ")
            findings.append(Finding(subject, PROBLEM, text, fix))
    return findings


def _versions() -> Result:
    try:
        import zmq
    except ImportError as error:
        return PROBLEM, f"pyzmq does not load: {error}", "pip install --force-reinstall pyzmq"
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    software = f"Python {platform.python_version()}, ZeroMQ {zmq.zmq_version()}"
    return OK, f"oarlock {oarlock.__version__}, {software}, {system}", ""


def _kernel() -> Result:
    package = glob.escape(os.path.dirname(oarlock.__file__))
    if glob.glob(os.path.join(package, "kernels", "backends", "shm", "_native*.so")):
        return OK, "compiled", ""
    return (
        WARNING,
        "missing: collectives go over TCP, which is many times slower",
        "install a C compiler and Python's headers, then reinstall oarlock with --no-cache-dir",
    )


def _frameworks() -> Result:
    found = []
    for name in _FRAMEWORKS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return OK, ", ".join(found) or "none", ""


def _cores() -> Result:
    cores, quota = linux.allowed_cores(), linux.cpu_quota()
    text = f"{cores} of {os.cpu_count()} allowed" + (
        f", with a cgroup quota of {quota:g}" if quota else ""
    )
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdecimal() and int(threads) > (quota or cores):
        return (
            WARNING,
            f"{text}, but OMP_NUM_THREADS={threads}",
            "unset it, so that the cores are shared among the ranks",
        )
    return OK, text, ""


def _devices() -> Result:
    kind, found, why = devices.find(None, os.environ, None)
    return OK, why if found else f"{kind.name}: {why}", ""


def _nccl() -> Result:
    has_gpu = bool(devices.find(GPU, os.environ, None).devices)
    if not has_gpu and not find_spec("cupy"):
        return OK, "not needed: there is no GPU", ""
    command = [
        sys.executable,
        "-m",
        "oarlock.kernels.backends.nccl.cuda",
    ]  # it loads CuPy and the driver
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode == 0:
        return OK, done.stdout.strip(), ""
    text, _, fix = " ".join(done.stderr.split())[-600:].rpartition("; ")
    return WARNING, text or fix, fix if text else "reinstall CuPy"


def _open_files() -> Result:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    ranks = min(MAX_RANKS, ports.ranks_within(hard))
    text = f"limit {hard}, enough for {counted(ranks, 'rank')}"
    return (OK, text, "") if ranks >= 64 else (WARNING, text, "raise it with ulimit -Hn")


def _shared_memory() -> Result:
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    text = f"{free / 2**30:.2f} GiB free"
    if free < 2**30:
        return (
            WARNING,
            f"{text}: oarlock needs none, but NCCL and data loaders do",
            "start the container with --shm-size 8g",
        )
    return OK, text, ""


def _sockets() -> Result:
    with sockets.private_folder() as folder:
        try:
            with socket.create_server((LOOPBACK, 0)) as server:
                socket.create_connection(server.getsockname(), timeout=5).close()
        except OSError as error:
            return PROBLEM, f"loopback does not work: {error}", "ip link set lo up"
        return OK, f"loopback works, and Unix sockets go in {os.path.dirname(folder)}", ""


def _settings() -> Result:
    stale = stale_names(os.environ)
    own = {name: value for name, value in os.environ.items() if name not in stale}
    try:
        sources = (settings := Settings([], own)).sources
        read_cluster(settings, own)
    except ValueError as error:
        return PROBLEM, str(error), "correct or unset that variable"
    return OK, ", ".join(sorted(set(map(str, sources.values())))) or "none in the environment", ""


def _self_test() -> Result:
    command = [
        sys.executable,
        "-m",
        "oarlock",
        "launch",
        "--standalone",
        "-n",
        "2",
        "--device",
        "cpu",
        "--stall-timeout",
        "30",
        "-m",
        "oarlock.kernels.programs.selftest",
    ]
    environ = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    began = time.monotonic()
    done = subprocess.run(
        command,
        env=environ,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode == 0:
        return (
            OK,
            f"2 ranks started, reduced and broadcast correctly in {time.monotonic() - began:.2f} s",
            "",
        )
    lines = done.stderr.splitlines()
    reason = next(
        (line for line in reversed(lines) if line.startswith(("rank ", "oarlock:"))),
        f"exit code {done.returncode}",
    )
    return (
        PROBLEM,
        reason,
        f"mend the problems above; to see it fail, run: oarlock {' '.join(command[3:])}",
    )
