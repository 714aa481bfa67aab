import importlib.util
import shutil
import tempfile
from pathlib import Path

import pytest
import simulated_gpu

pytest.register_assert_rewrite("harness")

from harness import PATIENCE, Sandbox  # noqa: E402


@pytest.fixture
def sandbox(tmp_path, request):
    """Every test that uses it also checks that its jobs left no process and no socket."""
    # A job may be silent for most of its test's time; the rest is for showing what it printed.
    timeout = request.node.get_closest_marker("timeout")
    patience = 0.75 * timeout.args[0] if timeout else PATIENCE
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets:  # short enough for a socket's path
        sandbox = Sandbox(tmp_path, Path(sockets), patience)
        yield sandbox
        sandbox.close()


@pytest.fixture(scope="session")
def four_gpus(tmp_path_factory):
    """Variables under which NVIDIA's real binding finds a stand-in for the driver."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    simulated_gpu.compile_library(folder / "libnvidia-ml.so.1", simulated_gpu.NATIVE / "nvml.c")
    return {"LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": None}


@pytest.fixture
def gpus(sandbox):
    """This is `sandbox`, with the real CuPy on four simulated GPUs."""
    if not simulated_gpu.IS_SUPPORTED or not importlib.util.find_spec("cupy"):
        pytest.skip("needs x86-64, and make test-all")
    sandbox.environ |= simulated_gpu.environment() | {"CUDA_VISIBLE_DEVICES": None}
    sandbox.environ["PYTHONPATH"] += f":{Path(__file__).parent / 'ranks'}"
    return sandbox


@pytest.fixture(params=["shm", "tcp"])
def backend(request, sandbox):
    """Scripts find it in $BACKEND."""
    sandbox.environ["BACKEND"] = request.param
    return request.param
