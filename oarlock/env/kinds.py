"""The kinds of device that ranks can be planned on."""

from typing import NamedTuple


class Kind(NamedTuple):
    name: str
    mask: str  # the variable that says which devices a process sees
    selector: str  # the variable that tells Paddle which of those to use
    backend: str  # Paddle's name for the collective library


CPU = Kind("cpu", "", "", "gloo")
GPU = Kind("gpu", "CUDA_VISIBLE_DEVICES", "FLAGS_selected_gpus", "nccl")

# In order of preference.
ACCELERATORS = (
    GPU,
    Kind("mlu", "MLU_VISIBLE_DEVICES", "FLAGS_selected_mlus", "xccl"),
    Kind("xpu", "XPU_VISIBLE_DEVICES", "FLAGS_selected_xpus", "bkcl"),
    Kind("npu", "ASCEND_RT_VISIBLE_DEVICES", "FLAGS_selected_npus", "xccl"),
)
KINDS = {kind.name: kind for kind in (CPU, *ACCELERATORS)}

BACKENDS = ("auto", "cpu", "shm", "tcp", "nccl", "mpi")  # of oarlock.init()
