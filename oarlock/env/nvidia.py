"""What NVIDIA's management library knows. Asking it creates no CUDA context."""

import contextlib
import ctypes
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple


class Gpu(NamedTuple):
    uuid: str
    instances: tuple[str, ...] = ()  # every name that its MIG instances go by


def installed_gpus() -> list[Gpu]:
    """All of the host's GPUs, whatever CUDA_VISIBLE_DEVICES says."""
    with _library() as nvml:
        return [_describe(nvml, handle) for handle in _handles(nvml)]


def memory_by_pid() -> Counter[int]:
    """The bytes of GPU memory that each process holds; empty where the driver does not tell."""
    used: Counter[int] = Counter()
    with contextlib.suppress(RuntimeError), _library() as nvml:
        for handle in _handles(nvml):
            for process in nvml.nvmlDeviceGetComputeRunningProcesses(handle):
                used[process.pid] += process.usedGpuMemory or 0
    return used


@contextlib.contextmanager
def _library() -> Iterator[Any]:
    """The started binding, or None on a host with no driver."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")  # fails much faster than the binding imports
    except OSError:
        yield None
        return
    import pynvml

    try:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError_DriverNotLoaded:  # a CPU node that shares the GPU nodes' image
            yield None
            return
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise RuntimeError(
            f"the NVIDIA driver cannot list its GPUs ({error}); "
            "see what nvidia-smi says, or pass --device cpu"
        ) from None


def _handles(nvml: Any) -> list[Any]:
    handles = []
    for index in range(nvml.nvmlDeviceGetCount() if nvml else 0):
        # CUDA does not count a GPU that a scheduler's cgroup withholds.
        with contextlib.suppress(nvml.NVMLError_NoPermission):
            handles.append(nvml.nvmlDeviceGetHandleByIndex(index))
    return handles


def _describe(nvml: Any, handle: Any) -> Gpu:
    uuid = nvml.nvmlDeviceGetUUID(handle)
    names: list[str] = []
    with contextlib.suppress(nvml.NVMLError):  # most GPUs have no MIG
        for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with contextlib.suppress(nvml.NVMLError_NotFound):
                instance = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
                names.append(nvml.nvmlDeviceGetUUID(instance))
                slice_ = nvml.nvmlDeviceGetGpuInstanceId(instance)
                names.append(f"MIG-{uuid}/{slice_}/{nvml.nvmlDeviceGetComputeInstanceId(instance)}")
    return Gpu(uuid, tuple(names))
