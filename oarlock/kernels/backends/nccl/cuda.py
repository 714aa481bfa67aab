"""Loads CuPy and NCCL and chooses this rank's GPU, or says what is missing and how to get it.

`oarlock doctor` runs this module as a program, because the launcher must not load CUDA itself.
The program prints one line of JSON, with either the key "versions" or "problem" and "fix".
"""

import contextlib
import functools
import os
import warnings
from importlib.util import find_spec
from typing import Any

from oarlock.env import devices
from oarlock.env.kinds import GPU
from oarlock.env.parallel import ParallelEnv
from oarlock.errors import Error, MachineError
from oarlock.rendezvous.store.messages import ADDRESS_VARIABLE

_INSTALL = "install oarlock's extra for your driver, cuda13 or cuda12"
_OLDEST_CUPY = 13

# These are CUDA's error codes.
_STUB_DRIVER = 34
_NO_DRIVER = 35
_NO_DEVICE = 100

_NO_SWITCH = contextlib.nullcontext()

_default_device: int | None = None


def is_wanted() -> bool:
    """Return whether backend="auto" should choose NCCL: the rank has a GPU, and CuPy is there."""
    if ParallelEnv().device_type == GPU.name:
        return bool(find_spec("cupy"))
    if ADDRESS_VARIABLE in os.environ:  # oarlock started this rank, and gave it no GPU.
        return False
    return bool(find_spec("cupy") and devices.find(GPU, os.environ, None).devices)


@functools.cache
def load_cupy() -> Any:
    """Import and return CuPy."""
    try:
        import cupy
    except ImportError as error:
        state = f"does not load ({error})"
        if error.name == "cupy":
            state = "is not installed"
        raise _unusable(f"the nccl backend needs CuPy, which {state}", _INSTALL) from None
    if int(cupy.__version__.split(".")[0]) < _OLDEST_CUPY:
        problem = f"the nccl backend needs CuPy {_OLDEST_CUPY} or later, not {cupy.__version__}"
        raise _unusable(problem, _INSTALL)
    return cupy


def load_nccl() -> Any:
    """Import and return CuPy's binding of NCCL."""
    cupy = load_cupy()
    with warnings.catch_warnings():
        # CuPy only warns about a missing library. The error below says so instead.
        warnings.simplefilter("ignore")
        from cupy.cuda import nccl
    if not nccl.available:
        fix = f"run: pip install nvidia-nccl-cu{_cuda_major(cupy)}"
        raise _unusable("CuPy cannot find libnccl", fix)
    return nccl


def device_count() -> int:
    """Return the number of GPUs that CUDA sees, and raise if it sees none."""
    cupy = load_cupy()
    try:
        count = int(cupy.cuda.runtime.getDeviceCount())
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status in (_NO_DRIVER, _STUB_DRIVER):
            raise _unusable(
                f"there is no NVIDIA driver, or it is too old for CUDA {_cuda_major(cupy)}",
                "install one (in Docker, pass --gpus all), or a CuPy for an earlier CUDA",
            ) from None
        if error.status != _NO_DEVICE:
            problem = f"CUDA does not start ({error})"
            raise _unusable(problem, "check that nvidia-smi works") from None
        count = 0
    if not count:
        state = "is unset"
        if GPU.mask in os.environ:
            state = f"is {os.environ[GPU.mask]!r}"
        raise _unusable(
            f"no GPU is visible ({GPU.mask} {state})",
            "check that variable and nvidia-smi, and do not launch with --device cpu",
        )
    return count


def bind() -> int:
    """Make the rank's GPU the calling thread's current device, and return its number."""
    # Otherwise the first call that uses each algorithm would block until all ranks had made it.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    if os.environ.get("NCCL_COMM_BLOCKING", "").strip() == "0":
        raise _unusable(
            "NCCL_COMM_BLOCKING=0 makes NCCL's calls return early, which CuPy cannot handle",
            "unset it, and for PyTorch's groups set TORCH_NCCL_USE_COMM_NONBLOCKING=1 instead",
        )
    load_nccl()
    device = own_device()
    use(device)
    return device


def use(device: int) -> None:
    """Make the device current on this thread, and the default of threads that are new to CUDA."""
    global _default_device
    load_cupy().cuda.Device(device).use()
    _default_device = device


def on_device(device: int) -> contextlib.AbstractContextManager[object]:
    """Return a context in which the device is current, so that new arrays are made on it."""
    cuda = load_cupy().cuda
    if cuda.runtime.getDevice() == device:
        return _NO_SWITCH
    # Every new thread starts on GPU 0. Switching back to that afterwards would create a context
    # there, which takes hundreds of megabytes for each rank.
    if _default_device is not None and not cuda.driver.ctxGetCurrent():
        cuda.runtime.setDevice(_default_device)
    context: contextlib.AbstractContextManager[object] = cuda.Device(device)
    return context


def own_device() -> int:
    """Return the number of this rank's GPU."""
    place = ParallelEnv()
    count = device_count()
    if place.device_type != GPU.name:
        # Other launchers leave the choice to the rank, and may or may not hide the other GPUs.
        return place.local_rank % count
    if place.device_id >= count:
        raise _unusable(
            f"this rank was given GPU {place.device_id}, but CUDA sees only {count}",
            f"do not change {GPU.mask} in the script",
        )
    return place.device_id


def versions() -> str:
    """Describe the versions of CuPy, NCCL and the driver, and the number of GPUs."""
    cupy = load_cupy()
    nccl = load_nccl().get_version()
    count = device_count()
    driver = cupy.cuda.runtime.driverGetVersion()
    return (
        f"CuPy {cupy.__version__} for CUDA {_cuda_major(cupy)}, "
        f"NCCL {nccl // 10000}.{nccl // 100 % 100}.{nccl % 100}, "
        f"a driver for CUDA {driver // 1000}.{driver // 10 % 100}, {count} visible"
    )


def _cuda_major(cupy: Any) -> int:
    return int(cupy.cuda.driver.get_build_version()) // 1000


def _unusable(problem: str, fix: str) -> Error:
    """Return the `oarlock.Error` that scripts catch. Its argument keeps the two parts apart."""
    return Error(MachineError(problem, fix))


def _print_diagnosis() -> None:
    import json

    try:
        diagnosis = {"versions": versions()}
    except Error as error:
        (cause,) = error.args
        diagnosis = {"problem": cause.problem, "fix": cause.fix}
    print(json.dumps(diagnosis))


if __name__ == "__main__":
    _print_diagnosis()
