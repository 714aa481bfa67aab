"""This module checks that ids and labels on a GPU are in range, without making the host wait.

The kernel that uses an id also checks it. If the id is out of range, the kernel writes it into the
*report*, which is three integers in pinned host memory that every GPU can write to. The host reads
the report before each later check, whenever the script reads a value from a GPU, and at exit.

On a GPU the error is therefore raised a little late, so its message names the line of the script
that passed the bad id.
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

# A kernel that checks ids declares `PARAMETERS`, gets their values from `arguments`, and calls the
# function in `PREAMBLE` as `is_valid(id, count, check, report)`.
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

# A check is identified by what it checks ("id" or "label") and by a line of the script. A kernel
# refers to its check by a number. The numbers start at 1, because 0 marks an empty report.
_check_numbers: dict[tuple[str, Site], int] = {}
# These GPUs have run a kernel that checks ids.
_devices: set[int] = set()


def out_of_range(what: str, id: int, count: int) -> str:
    """Return the message for an id or a label that is not in `range(count)`."""
    return f"the {what} {id} is not among 0 to {count - 1}"


def arguments(ids: Any, count: int, what: str) -> tuple[int, int, int]:
    """Return the values of `PARAMETERS` for a kernel that is about to use these ids.

    The ids must be in `range(count)`. `what` is the word that an error uses for one of them.
    """
    if isinstance(ids, np.ndarray):
        raise TypeError(f"the {what}s are on the host, and must be on the GPU too")
    raise_if_reported()
    _devices.add(ids.data.device_id)
    key = what, caller()
    if key not in _check_numbers:
        _check_numbers[key] = len(_check_numbers) + 1
    return count, _check_numbers[key], _report().ctypes.data


def raise_if_reported() -> None:
    """Raise ValueError if a kernel has reported a bad id. Otherwise, return without waiting."""
    if not _check_numbers or not _report()[0]:
        return
    check, id, count = _report().tolist()
    # Kernels that are already queued may have met the same id, which should be reported only once.
    cuda.load_cupy().cuda.get_current_stream().synchronize()
    _report()[0] = 0
    # The dict is copied because another thread may add a check meanwhile.
    checks = {number: key for key, number in _check_numbers.copy().items()}
    what, site = checks[check]
    raise ValueError(f"{out_of_range(what, id, count)}; the GPU met it at {place_of(site)}")


def finish_checks() -> None:
    """Wait until the GPUs have checked every id so far, and raise ValueError if one was bad."""
    for device in _devices.copy():
        with cuda.on_device(device):
            cuda.load_cupy().cuda.runtime.deviceSynchronize()
    raise_if_reported()


@functools.cache
def _report() -> Any:
    """Return the report. It holds the failed check's number or 0, the bad id, and the count."""
    memory = cuda.load_cupy().cuda.alloc_pinned_memory(3 * 8)
    report = np.frombuffer(memory, np.int64, 3)
    report[:] = 0
    atexit.register(_report_at_exit, os.getpid())
    return report


def _report_at_exit(pid: int) -> None:
    """Make the process fail if it used a bad id and no error has been raised for that yet."""
    # A forked child inherits this handler, but it cannot use its parent's GPU.
    if os.getpid() != pid or work_queue.script_has_failed():
        return
    try:
        with contextlib.suppress(cuda.load_cupy().cuda.runtime.CUDARuntimeError):
            finish_checks()
    except ValueError as error:
        print(f"ValueError: {error}", file=sys.stderr)
        linux.override_exit_code(1)
