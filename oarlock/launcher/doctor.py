"""The checks of this machine behind `oarlock doctor`. Each gives a fix for what it finds."""

import contextlib
import glob
import json
import os
import platform
import resource
import shlex
import shutil
import socket
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from importlib.util import find_spec
from typing import NamedTuple

import oarlock
from oarlock import limits, linux, paths
from oarlock.env import devices, ports
from oarlock.env.cluster import read_cluster
from oarlock.env.inherited import stale_names
from oarlock.env.kinds import GPU
from oarlock.env.settings import VARIABLES, Settings
from oarlock.env.values import LOOPBACK, MAX_RANKS
from oarlock.errors import UsageError
from oarlock.launcher import patch_checks
from oarlock.launcher.base import sockets
from oarlock.text import counted

# These are the levels of a result. Only a problem makes `oarlock doctor` fail.
OK = "ok"
WARNING = "warning"
PROBLEM = "problem"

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
_GIB = 1 << 30
_ENOUGH_RANKS = 64  # on one host
_LONGEST_NCCL_ERROR = 600  # characters
_LAUNCH = ["launch", "--standalone", "-n", "2", "--device", "cpu", "--no-record"]
_SELF_TEST = [*_LAUNCH, "--stall-timeout", "30", paths.rank_program("selftest")]
_PATCH_FIX = "use CPython, and look for a sitecustomize module or a .pth file that interferes"


class Result(NamedTuple):
    """What one check has found."""

    level: str
    text: str
    fix: str = ""


class Finding(NamedTuple):
    """A result, with the subject of its check."""

    subject: str
    level: str
    text: str
    fix: str


class _Watched(NamedTuple):
    """A framework whose calls oarlock can see, and what to do if it cannot."""

    name: str
    module: str
    fix: str


_WATCHED = (
    _Watched(
        "PyTorch", "torch", "use PyTorch 2.9 or later, and do not set TORCH_FR_BUFFER_SIZE to 0"
    ),
    _Watched("Paddle", "paddle", "use Paddle 3.3"),
)


def examine() -> list[Finding]:
    """Run all checks."""
    checks: dict[str, Callable[[], Result]] = {
        "versions": _check_versions,
        "C kernel": _check_kernel,
        "frameworks": _check_frameworks,
        "cores": _check_cores,
        "devices": _check_devices,
        "NCCL": _check_nccl,
        "open files": _check_open_files,
        "/dev/shm": _check_shared_memory,
        "sockets": _check_sockets,
        "bootstrap": _check_bootstrap,
        "preloading": _check_preloading,
        "watching": _check_watching,
        "settings": _check_settings,
        "self-test": _run_self_test,
    }
    return [Finding(subject, *_run_check(check)) for subject, check in checks.items()]


def _run_check(check: Callable[[], Result]) -> Result:
    try:
        return check()
    except UsageError as error:
        return Result(PROBLEM, error.problem, error.fix)
    except (ValueError, RuntimeError, OSError, ImportError, MemoryError) as error:
        if cause := limits.explain(error):
            return Result(PROBLEM, cause.problem, cause.fix)
        return Result(PROBLEM, str(error))


def _check_versions() -> Result:
    try:
        import zmq
    except ImportError as error:
        fix = "pip install --force-reinstall pyzmq"
        return Result(PROBLEM, f"pyzmq does not load: {error}", fix)
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    software = f"Python {platform.python_version()}, ZeroMQ {zmq.zmq_version()}"
    return Result(OK, f"oarlock {oarlock.__version__}, {software}, {system}")


def _check_kernel() -> Result:
    package = glob.escape(os.path.dirname(oarlock.__file__))
    if glob.glob(os.path.join(package, "kernels", "backends", "_native*.so")):
        return Result(OK, "compiled")
    return Result(
        WARNING,
        "missing: collectives go over TCP, which is many times slower",
        "install a C compiler and Python's headers, then reinstall oarlock with --no-cache-dir",
    )


def _check_frameworks() -> Result:
    installed = []
    for name in _FRAMEWORKS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            installed.append(f"{name} {metadata.version(name)}")
    return Result(OK, ", ".join(installed) or "none")


def _check_cores() -> Result:
    cores = linux.allowed_cores()
    quota = linux.cpu_quota()
    text = f"{cores} of {os.cpu_count()} allowed"
    if quota:
        text += f", with a cgroup quota of {quota:g}"
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdecimal() and int(threads) > (quota or cores):
        return Result(
            WARNING,
            f"{text}, but OMP_NUM_THREADS={threads}",
            "unset it, so that the cores are shared among the ranks",
        )
    return Result(OK, text)


def _check_devices() -> Result:
    inventory = devices.find(None, os.environ, None)
    if inventory.devices:
        return Result(OK, inventory.why)
    return Result(OK, f"{inventory.kind.name}: {inventory.why}")


def _check_nccl() -> Result:
    has_gpu = bool(devices.find(GPU, os.environ, None).devices)
    if not has_gpu and not find_spec("cupy"):
        return Result(OK, "not needed: there is no GPU")
    # Another process loads CuPy and the driver, because either of them may crash.
    command = paths.python_command("oarlock.kernels.backends.nccl.cuda")
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    diagnosis = _last_json_object(done.stdout)
    if "problem" in diagnosis:
        return Result(WARNING, _one_line(diagnosis["problem"]), diagnosis["fix"])
    if "versions" in diagnosis and done.returncode == 0:
        return Result(OK, diagnosis["versions"])
    text = _one_line(done.stderr) or f"loading CuPy ended with exit code {done.returncode}"
    return Result(WARNING, text, "reinstall CuPy")


def _last_json_object(output: str) -> dict[str, str]:
    """Return the last line that is a JSON object, or {}. Libraries may print lines of their own."""
    for line in reversed(output.splitlines()):
        if line.startswith("{"):
            with contextlib.suppress(ValueError):
                return dict(json.loads(line))
    return {}


def _one_line(error: str) -> str:
    """Return the end of a long error, as one line."""
    return " ".join(error.split())[-_LONGEST_NCCL_ERROR:]


def _check_open_files() -> Result:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    ranks = min(MAX_RANKS, ports.ranks_within(hard_limit))
    text = f"limit {hard_limit}, enough for {counted(ranks, 'rank')}"
    if ranks < _ENOUGH_RANKS:
        return Result(WARNING, text, "raise it with ulimit -Hn")
    return Result(OK, text)


def _check_shared_memory() -> Result:
    free = 0
    if os.path.isdir("/dev/shm"):
        free = shutil.disk_usage("/dev/shm").free
    text = f"{free / _GIB:.2f} GiB free"
    if free < _GIB:
        return Result(
            WARNING,
            f"{text}: oarlock needs none, but NCCL and data loaders do",
            "start the container with --shm-size 8g",
        )
    return Result(OK, text)


def _check_sockets() -> Result:
    with sockets.private_folder() as folder:
        try:
            with socket.create_server((LOOPBACK, 0)) as server:
                socket.create_connection(server.getsockname(), timeout=5).close()
        except OSError as error:
            return Result(PROBLEM, f"loopback does not work: {error}", "ip link set lo up")
        if not os.path.isdir(folder):
            text = "loopback works, but a rank in a container cannot reach the launcher"
            return Result(WARNING, text, "set TMPDIR to a short, writable path")
        return Result(OK, f"loopback works, and Unix sockets go in {os.path.dirname(folder)}")


def _check_bootstrap() -> Result:
    failing = patch_checks.failing_bootstrap_patches()
    if not failing:
        return Result(OK, "all patches that report failures and stacks take hold")
    losses = [f"{trial.name} does not take hold, so {trial.loss}" for trial in failing]
    return Result(WARNING, "; ".join(losses), _PATCH_FIX)


def _check_preloading() -> Result:
    failing = patch_checks.failing_preload_patches()
    if not failing:
        return Result(OK, "all patches that watch the imports take hold")
    text = f"{', '.join(failing)} cannot be patched, so --preload starts fresh interpreters"
    return Result(WARNING, text, _PATCH_FIX)


def _check_settings() -> Result:
    """Check the job options that are set in the environment."""
    stale = stale_names(os.environ)
    environ = {name: value for name, value in os.environ.items() if name not in stale}
    try:
        settings = Settings([], environ)
        read_cluster(settings, environ)
    except ValueError as error:
        return Result(PROBLEM, str(error), "correct or unset that variable")
    sources = sorted({str(source) for source in settings.sources.values()})
    return Result(OK, ", ".join(sources) or "none in the environment")


def _check_watching() -> Result:
    """The frameworks' interfaces are private, so only a real job can show that they still work."""
    installed = [each for each in _WATCHED if find_spec(each.module)]
    if not installed:
        return Result(OK, "not tried: neither PyTorch nor Paddle is installed")
    with ThreadPoolExecutor() as pool:  # Each job takes seconds to import its framework.
        warnings = list(filter(None, pool.map(_try_to_watch, installed)))
    if warnings:
        text = "; ".join(each.text for each in warnings)
        return Result(WARNING, text, "; ".join(each.fix for each in warnings))
    return Result(OK, f"a mismatch was seen in {' and '.join(each.name for each in installed)}")


def _try_to_watch(framework: _Watched) -> Result | None:
    """Return a warning, or None if the framework's calls were seen."""
    name, module, fix = framework
    # A framework's first import from a network file system can take over a minute.
    options = ["--stall-timeout", "2m", "--preload", module]
    done = _run_job([*_LAUNCH, *options, paths.rank_program("mismatch"), module])
    if "all_reduce(int32[4])" in done.stderr:
        return None
    if done.returncode:
        return Result(WARNING, f"a {name} job fails: {_one_line(done.stderr)}", f"reinstall {name}")
    loss = "its hangs, mismatches and stragglers go unnamed"
    return Result(WARNING, f"this {name}'s calls cannot be seen, so {loss}", fix)


def _run_job(words: list[str]) -> subprocess.CompletedProcess[str]:
    """Run `oarlock WORDS`, without the job options that are set in the environment."""
    environ = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    return subprocess.run(
        [*paths.python_command("oarlock"), *words],
        env=environ,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )


def _run_self_test() -> Result:
    began = time.monotonic()
    done = _run_job(_SELF_TEST)
    seconds = time.monotonic() - began
    if done.returncode == 0:
        return Result(OK, f"2 ranks started, reduced and broadcast correctly in {seconds:.2f} s")
    reason = f"exit code {done.returncode}"
    for line in done.stderr.splitlines():
        if line.startswith(("rank ", "oarlock:")):
            reason = line
    if cause := limits.explain_output(done.stderr):
        return Result(PROBLEM, cause.problem, cause.fix)
    fix = f"mend the problems above; to see it fail, run: oarlock {shlex.join(_SELF_TEST)}"
    return Result(PROBLEM, reason, fix)
