"""Checks ids and labels that are on a GPU, without making the host wait.

The kernel that uses an id also checks it, and notes a bad one in a few words of host memory that
GPUs can write to. The host looks there at each later check, whenever the script reads a value,
and at exit. So on a GPU the error comes a little late, and names the line that it is about.
"""

import atexit
import contextlib
import functools
import os
import sys
from typing import Any

import numpy as np

from oarlock import linux
from oarlock.kernels import work_queue
from oarlock.kernels.backends.nccl import cuda
from oarlock.kernels.calls import Site, caller, place_of

# A kernel takes these parameters, and calls `is_valid(id, count, check, report)`.
PARAMETERS = "int64 count, int64 check, uint64 report"
PREAMBLE = """
__device__ bool is_valid(long long id, long long count, long long check, unsigned long long at) {
    if (0 <= id && id < count)
        return true;
    volatile long long *report = (volatile long long *)at;
    if (report[0] == 0) {
        report[1] = id;
        report[2] = count;
        __threadfence_system();  // The host must see the details no later than the check's number.
        report[0] = check;
    }
    return false;
}
"""

_checks: dict[tuple[str, Site], int] = {}  # Each kind of id at each line has a number, from 1.
_devices: set[int] = set()


def out_of_range(what: str, id: int, count: int) -> str:
    return f"the {what} {id} is not among 0 to {count - 1}"


def arguments(ids: Any, count: int, what: str) -> tuple[int, int, int]:
    """Return the values of `PARAMETERS`, for a kernel that is about to use these ids."""
    if isinstance(ids, np.ndarray):
        raise TypeError(f"the {what}s are on the host, and must be on the GPU too")
    raise_if_reported()
    _devices.add(ids.data.device_id)
    key = what, caller()
    if key not in _checks:
        _checks[key] = len(_checks) + 1
    return count, _checks[key], _report().ctypes.data


def raise_if_reported() -> None:
    if not _checks or not _report()[0]:
        return
    check, id, count = _report().tolist()
    # Kernels that are already queued may have met the same id, which should be reported only once.
    cuda.load_cupy().cuda.get_current_stream().synchronize()
    _report()[0] = 0
    what, site = next(key for key, number in _checks.copy().items() if number == check)
    raise ValueError(f"{out_of_range(what, id, count)}; the GPU met it at {place_of(site)}")


def finish_checks() -> None:
    """Wait until the GPUs have checked every id so far, and raise the error of a bad one."""
    for device in _devices.copy():
        with cuda.on_device(device):
            cuda.load_cupy().cuda.runtime.deviceSynchronize()
    raise_if_reported()


@functools.cache
def _report() -> Any:
    """Return the three words: the check's number or 0, the bad id, and the count."""
    report = np.frombuffer(cuda.load_cupy().cuda.alloc_pinned_memory(24), np.int64, 3)
    report[:] = 0
    atexit.register(_report_at_exit, os.getpid())
    return report


def _report_at_exit(pid: int) -> None:
    if os.getpid() != pid or work_queue.script_has_failed():
        return
    try:
        with contextlib.suppress(cuda.load_cupy().cuda.runtime.CUDARuntimeError):
            finish_checks()
    except ValueError as error:
        print(f"ValueError: {error}", file=sys.stderr)
        linux.override_exit_code(1)
