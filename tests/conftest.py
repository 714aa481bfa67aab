"""These fixtures are available to every test. harness.py explains how to write a test with them."""

import fcntl
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest
import simulated_gpu

# This makes the harness's assertions show their values, as those in a test do. It must come before
# the import.
pytest.register_assert_rewrite("harness")

from harness import PATIENCE, Sandbox  # noqa: E402
from namespaces import Hosts, need  # noqa: E402


def pytest_xdist_auto_num_workers(config):
    """Choose how many tests run at once.

    Most tests spend about half of their time waiting for processes, so two of them share a core.
    The heavy tests and those of the frameworks can each fill several cores and gigabytes.
    """
    cores = len(os.sched_getaffinity(0))
    selection = config.getoption("markexpr")
    if "not heavy" in selection and "not peers" in selection:
        return min(2 * cores, 8)
    return min(cores, 4)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Apply `heavy_after(n)` and `slow_after(n)`, which mark a test's cases after the first n."""
    cases_seen = Counter()
    for item in items:
        test = item.path, item.originalname
        cases_seen[test] += 1
        for name in "heavy", "slow":
            marker = item.get_closest_marker(f"{name}_after")
            if marker and cases_seen[test] > marker.args[0]:
                item.add_marker(name)


@pytest.fixture(scope="session", autouse=True)
def private_records(tmp_path_factory):
    """Keep the records of jobs that run outside a sandbox out of the developer's home folder."""
    os.environ["OARLOCK_STATE_DIR"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session", params=["openmpi", "mpich"])
def mpi_home(request, tmp_path_factory):
    """Install an MPI and mpi4py into an environment, whose folder has the MPI's name.

    All of xdist's workers share it. The first to need it installs it, while the others wait.
    """
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent
    home = folder / request.param
    with open(folder / f"{request.param}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "installed").exists():
            subprocess.run([sys.executable, "-m", "venv", home], check=True)
            install = home / "bin/pip", "install", "--quiet", request.param, "mpi4py"
            subprocess.run(install, check=True)
            (home / "installed").touch()
    return home


@pytest.fixture
def sandbox(tmp_path, request):
    """Give the test a `Sandbox`, and check afterwards that its jobs left no process or socket."""
    patience = PATIENCE
    timeout = request.node.get_closest_marker("timeout")
    if timeout:
        # A job may be silent for most of the test's time. The rest of the time is kept so that the
        # harness can fail first, and show what the job has printed.
        patience = 0.75 * timeout.args[0]
    # A Unix socket's path is limited to about 100 bytes, and `tmp_path` can be longer than that.
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets:
        sandbox = Sandbox(tmp_path, Path(sockets), patience)
        yield sandbox
        sandbox.close()


@pytest.fixture
def hosts(sandbox):
    """Give the test a cluster of four hosts, which namespaces.py describes. That needs root."""
    need("ip", "unshare", "nsenter")
    hosts = Hosts(sandbox)
    try:
        hosts.open()
        yield hosts
        assert not sandbox.survivors(within=PATIENCE)
    finally:
        hosts.close()


@pytest.fixture(scope="session")
def four_gpus(tmp_path_factory):
    """Return variables that make a job find four GPUs. Pass them as `env=four_gpus`.

    NVIDIA's real Python binding then loads a fake of the driver's management library. The GPUs can
    be listed, but nothing can run on them; the `gpus` fixture is for that.
    """
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    simulated_gpu.compile_library(folder / "libnvidia-ml.so.1", simulated_gpu.NATIVE / "nvml.c")
    return {"LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": None}


@pytest.fixture
def gpus(sandbox):
    """Return the sandbox, set up so that its jobs run the real CuPy on four simulated GPUs.

    The jobs can also import the modules in tests/ranks.
    """
    if not simulated_gpu.IS_SUPPORTED or not importlib.util.find_spec("cupy"):
        pytest.skip("needs x86-64, and make test-all")
    sandbox.environ |= simulated_gpu.environment() | {"CUDA_VISIBLE_DEVICES": None}
    sandbox.environ["PYTHONPATH"] += f":{Path(__file__).parent / 'ranks'}"
    return sandbox


@pytest.fixture(params=["shm", "tcp"])
def backend(request, sandbox):
    """Run the test once for each CPU backend. Its scripts find the backend's name in $BACKEND."""
    sandbox.environ["BACKEND"] = request.param
    return request.param
