import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import PATIENCE, Workshop  # noqa: E402


@pytest.fixture
def shop(tmp_path, request):
    """Every test that uses it also checks that its jobs left no process and no socket."""
    # A job may be silent for most of its test's time; the rest is for showing what it printed.
    timeout = request.node.get_closest_marker("timeout")
    patience = 0.75 * timeout.args[0] if timeout else PATIENCE
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets:  # short enough for a socket's path
        workshop = Workshop(tmp_path, Path(sockets), patience)
        yield workshop
        workshop.close()


@pytest.fixture(scope="session")
def four_gpus(tmp_path_factory):
    """Variables under which NVIDIA's real binding finds a stand-in for the driver."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("fake_nvml.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", source, "-o", folder / "libnvidia-ml.so.1"], check=True
    )
    return {"LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": None}


@pytest.fixture(params=["shm", "tcp"])
def backend(request, shop):
    """Scripts find it in $BACKEND."""
    shop.environ["BACKEND"] = request.param
    return request.param
