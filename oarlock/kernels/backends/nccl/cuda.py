"""Whether this rank has a GPU to work on, and if not, what it lacks.

Run as a program, it prints the versions for `oarlock doctor`.
"""

import contextlib
import functools
import os
import sys
import warnings
from importlib.util import find_spec
from typing import Any

from oarlock.env import devices
from oarlock.env.kinds import GPU
from oarlock.env.parallel import ParallelEnv
from oarlock.errors import Error
from oarlock.rendezvous.store.messages import ADDRESS_VARIABLE

INSTALL = "install oarlock's extra for your driver, cuda13 or cuda12"
_NO_DRIVER, _STUB_DRIVER, _NO_DEVICE = 35, 34, 100  # CUDA's error codes
_AS_IT_IS = contextlib.nullcontext()

_default_device: int | None = None


def is_wanted() -> bool:
    """By backend="auto": the rank has a GPU, and CuPy."""
    planned = ParallelEnv().device_type == GPU.name
    if not planned and ADDRESS_VARIABLE in os.environ:
        return False
    return bool(find_spec("cupy") and (planned or devices.find(GPU, os.environ, None).devices))


@functools.cache
def load_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        problem = "is not installed" if error.name == "cupy" else f"does not load ({error})"
        raise Error(f"the nccl backend needs CuPy, which {problem}; {INSTALL}") from None
    if int(cupy.__version__.split(".")[0]) < 13:
        raise Error(f"the nccl backend needs CuPy 13 or later, not {cupy.__version__}; {INSTALL}")
    return cupy


def load_nccl() -> Any:
    cupy = load_cupy()
    with warnings.catch_warnings():  # which is all that CuPy does about a missing library
        warnings.simplefilter("ignore")
        from cupy.cuda import nccl
    if not nccl.available:
        major = _cuda_major(cupy)
        raise Error(f"CuPy cannot find libnccl; run: pip install nvidia-nccl-cu{major}")
    return nccl


def device_count() -> int:
    cupy = load_cupy()
    try:
        count = int(cupy.cuda.runtime.getDeviceCount())
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status in (_NO_DRIVER, _STUB_DRIVER):
            raise Error(
                f"there is no NVIDIA driver, or it is too old for CUDA {_cuda_major(cupy)}; "
                "install one (in Docker, pass --gpus all), or a CuPy for an earlier CUDA"
            ) from None
        if error.status != _NO_DEVICE:
            raise Error(f"CUDA does not start ({error}); check that nvidia-smi works") from None
        count = 0
    if not count:
        mask = os.environ.get(GPU.mask)
        state = "is unset" if mask is None else f"is {mask!r}"
        raise Error(
            f"no GPU is visible ({GPU.mask} {state}); check that variable and nvidia-smi, "
            "and do not launch with --device cpu"
        )
    return count


def bind() -> int:
    """Makes the rank's GPU the calling thread's current device, and returns its number."""
    # Or else the first call that uses each algorithm would block, until all ranks had made it.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    if os.environ.get("NCCL_COMM_BLOCKING", "").strip() == "0":
        raise Error(
            "NCCL_COMM_BLOCKING=0 makes NCCL's calls return early, which CuPy cannot handle; "
            "unset it, and for PyTorch's groups set TORCH_NCCL_USE_COMM_NONBLOCKING=1 instead"
        )
    load_nccl()
    use(device := own_device())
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
        return _AS_IT_IS
    # Every new thread starts on GPU 0. Switching back to that afterwards would create a context
    # there, which takes hundreds of megabytes for each rank.
    if _default_device is not None and not cuda.driver.ctxGetCurrent():
        cuda.runtime.setDevice(_default_device)
    context: contextlib.AbstractContextManager[object] = cuda.Device(device)
    return context


def own_device() -> int:
    place, count = ParallelEnv(), device_count()
    # Other launchers leave the choice to the rank, and may or may not hide the other GPUs.
    device = place.device_id if place.device_type == GPU.name else place.local_rank % count
    if device >= count:
        raise Error(
            f"this rank was given GPU {device}, but CUDA sees only {count}; "
            f"do not change {GPU.mask} in the script"
        )
    return device


def versions() -> str:
    cupy, nccl, count = load_cupy(), load_nccl().get_version(), device_count()
    driver = cupy.cuda.runtime.driverGetVersion()
    return (
        f"CuPy {cupy.__version__} for CUDA {_cuda_major(cupy)}, "
        f"NCCL {nccl // 10000}.{nccl // 100 % 100}.{nccl % 100}, "
        f"a driver for CUDA {driver // 1000}.{driver // 10 % 100}, {count} visible"
    )


def _cuda_major(cupy: Any) -> int:
    return int(cupy.cuda.driver.get_build_version()) // 1000


if __name__ == "__main__":
    try:
        print(versions())
    except Error as problem:
        sys.exit(str(problem))
