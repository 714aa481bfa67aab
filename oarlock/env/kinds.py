"""Lists the kinds of device that ranks can run on."""

from typing import NamedTuple


class Kind(NamedTuple):
    """A kind of device, with the names that its driver and Paddle use for it."""

    name: str
    mask: str  # the variable that says which devices a process sees
    selector: str  # the variable that tells Paddle which of the visible devices to use
    backend: str  # Paddle's name for the collective library


CPU = Kind("cpu", "", "", "gloo")
GPU = Kind("gpu", "CUDA_VISIBLE_DEVICES", "FLAGS_selected_gpus", "nccl")

# By default a job runs on the first of these kinds that its host has.
ACCELERATORS = (
    GPU,
    Kind("mlu", "MLU_VISIBLE_DEVICES", "FLAGS_selected_mlus", "xccl"),
    Kind("xpu", "XPU_VISIBLE_DEVICES", "FLAGS_selected_xpus", "bkcl"),
    Kind("npu", "ASCEND_RT_VISIBLE_DEVICES", "FLAGS_selected_npus", "xccl"),
)
KINDS = {kind.name: kind for kind in (CPU, *ACCELERATORS)}

# These are the values of `backend` in oarlock.init().
BACKENDS = ("auto", "cpu", "shm", "tcp", "nccl", "mpi")
