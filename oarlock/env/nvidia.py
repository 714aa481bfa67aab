"""Asks NVIDIA's management library, NVML, about the GPUs. That creates no CUDA context."""

import contextlib
import ctypes
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from oarlock.errors import MachineError


class Gpu(NamedTuple):
    """A physical GPU. MIG can divide it into instances, each of which has two names."""

    uuid: str
    instances: tuple[str, ...] = ()  # every name of every instance


class Location(NamedTuple):
    """Where a GPU is plugged in, and what it is."""

    pci_address: str  # as sysfs writes it, or empty if the driver does not tell
    model: str


def installed_gpus() -> list[Gpu]:
    """List all of the host's GPUs, whatever CUDA_VISIBLE_DEVICES says."""
    with _library() as nvml:
        return [_describe(nvml, handle) for handle in _handles(nvml)]


def locations() -> dict[str, Location]:
    """Return each GPU's location by its UUID."""
    with _library() as nvml:
        return {nvml.nvmlDeviceGetUUID(handle): _locate(nvml, handle) for handle in _handles(nvml)}


def memory_by_pid() -> Counter[int]:
    """Count the bytes of GPU memory that each process holds, as far as the driver tells."""
    used: Counter[int] = Counter()
    with contextlib.suppress(MachineError), _library() as nvml:
        for handle in _handles(nvml):
            for process in nvml.nvmlDeviceGetComputeRunningProcesses(handle):
                used[process.pid] += process.usedGpuMemory or 0
    return used


@contextlib.contextmanager
def _library() -> Iterator[Any]:
    """Yield the `pynvml` module with NVML started, or None on a host that has no driver."""
    try:
        # Finding that the library is missing takes much less time than importing its binding.
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        yield None
        return
    import pynvml

    try:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError_DriverNotLoaded:  # A CPU node may share the GPU nodes' image.
            yield None
            return
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise MachineError(
            f"the NVIDIA driver cannot list its GPUs ({error})",
            "see what nvidia-smi says, or pass --device cpu",
            flags=("--device",),
        ) from None


def _handles(nvml: Any) -> list[Any]:
    if nvml is None:
        return []
    handles = []
    for index in range(nvml.nvmlDeviceGetCount()):
        # CUDA does not count a GPU that a scheduler's cgroup withholds.
        with contextlib.suppress(nvml.NVMLError_NoPermission):
            handles.append(nvml.nvmlDeviceGetHandleByIndex(index))
    return handles


def _locate(nvml: Any, handle: Any) -> Location:
    address = model = ""
    with contextlib.suppress(nvml.NVMLError):
        pci = nvml.nvmlDeviceGetPciInfo(handle)
        address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        model = nvml.nvmlDeviceGetName(handle)
    return Location(address, model)


def _describe(nvml: Any, handle: Any) -> Gpu:
    uuid = nvml.nvmlDeviceGetUUID(handle)
    names: list[str] = []
    with contextlib.suppress(nvml.NVMLError):  # Most GPUs have no MIG.
        for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with contextlib.suppress(nvml.NVMLError_NotFound):
                instance = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
                names.append(nvml.nvmlDeviceGetUUID(instance))
                gpu_instance = nvml.nvmlDeviceGetGpuInstanceId(instance)
                compute_instance = nvml.nvmlDeviceGetComputeInstanceId(instance)
                names.append(f"MIG-{uuid}/{gpu_instance}/{compute_instance}")
    return Gpu(uuid, tuple(names))
