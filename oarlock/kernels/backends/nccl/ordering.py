"""Keeps work on the GPU from waiting for a CUDA call that a kernel load has blocked.

Loading a kernel, which a script may do at any line, can wait for the whole device to go idle while
it blocks every other thread's CUDA calls. Messages make their CUDA calls on background threads.
So a kernel that is on the device must never depend on a message that has yet to be launched:

    rank 0:  send(x, 1, wait=False)   all_reduce(y)   y + 1, which loads a kernel
    rank 1:  recv(x, 0)               all_reduce(y)

If rank 0 launched its all-reduce at once, the load would wait for that, the all-reduce for rank 1,
and rank 1 for the send, which the load blocks. Two rules prevent such circles:

1. While a message is pending, a collective is launched only after all ranks have called it. With
   `wait=False` the caller does not wait for that, and the launch is *deferred* to another thread.
2. A process launches one message at a time, and starts the next only after the peer has launched
   its side too. Otherwise two ranks could each launch their send, and each block their recv.

The state is the process's, because all of its groups share the device.
"""

import concurrent.futures
import threading
import weakref
from collections.abc import Callable
from typing import Any

from oarlock.kernels.tasks import Task
from oarlock.kernels.work_queue import WorkQueue

# The messages and the deferred collectives that have CUDA calls still to make.
pending: set[object] = set()

message_launch = threading.Lock()  # for rule 2

_last_deferred: Task | None = None


def count_as_pending(work: Callable[[], Any]) -> Callable[[], Any]:
    """Wrap `work`, which is then in `pending` until it has run or has been dropped."""
    key = weakref.ref(work, pending.discard)
    pending.add(key)

    def run() -> Any:
        try:
            return work()
        finally:
            pending.discard(key)

    return run


def defer(launch: Callable[[], None], queue: WorkQueue, at_exit: Callable[[], None]) -> Task:
    """Call `launch` in the queue. NCCL needs the order of calls kept, even between groups."""
    global _last_deferred
    earlier = _last_deferred

    def in_order() -> None:
        if earlier:
            concurrent.futures.wait([earlier])
        launch()

    _last_deferred = queue.submit(count_as_pending(in_order), at_exit)
    return _last_deferred


def forget_deferred() -> None:
    """Let go of the last deferred collective, once the groups are dropped."""
    global _last_deferred
    _last_deferred = None


def await_deferred() -> None:
    """Wait until every deferred collective has been launched, or has failed."""
    last = _last_deferred
    if last and not last.done():
        concurrent.futures.wait([last])
