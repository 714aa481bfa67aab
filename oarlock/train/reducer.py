"""Averages one model's gradients over the ranks, bucket by bucket, while backward still runs.

The gradients lie end to end in one array for each dtype and place. A bucket is a slice of such an
array, and is all-reduced where it lies. Backward reaches the last layers first, so the buckets are
sent from the last to the first, each as soon as its gradients are complete.

Ranks may use different parameters in a step. A rank sends zeros for a gradient that it lacks, and
a flag for each parameter that says whether it had one. A parameter that had a gradient on no rank
has none afterwards either.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock import interrupts
from oarlock.errors import Error
from oarlock.graph.devices import CPU, working_on
from oarlock.kernels.group import Group
from oarlock.train.parameter import (
    GRAD_NONE,
    GRAD_WRITTEN,
    FlatBuffer,
    Parameter,
    by_dtype_and_place,
)

_FLAG_ALIGNMENT = 16  # The flags are padded to a multiple of this, to keep the gradients aligned.
_serial_numbers = itertools.count()


class BucketSizes(NamedTuple):
    """A bucket is closed when it holds this many bytes.

    The first layers' gradients come last, when no work is left to overlap with their all-reduce.
    So their bucket has a size of its own, which is usually smaller.
    """

    first_layers: float
    others: float


class _Gradients:
    """Holds the gradients of parameters with one dtype and place, and a flag for each parameter.

    On CPU the flags lie before the gradients in the same array, and travel in the bucket of the
    first layers. Reading them from a GPU would make the host wait, so there they stay on the host
    and travel in a call of their own.
    """

    def __init__(self, parameters: Sequence[Parameter], group: Group) -> None:
        first = parameters[0]
        length = sum(each.size for each in parameters)
        self.parameters = parameters
        self.on_gpu = first.place != CPU
        if self.on_gpu:
            self.offset = 0  # where in the array the gradients start
            with first.place.entered():
                self.array = first.place.library.empty(length, first.dtype)
            self.flags = np.empty(len(parameters), bool)
        else:
            self.offset = math.ceil(len(parameters) / _FLAG_ALIGNMENT) * _FLAG_ALIGNMENT
            self.array = group.empty(self.offset + length, first.dtype)
            self.array[: self.offset] = 0
            self.flags = self.array[: len(parameters)]
        self.buffer = FlatBuffer(parameters, self.array[self.offset :])


class _Bucket:
    """A bucket holds the gradients of neighbouring parameters, which one all-reduce averages."""

    def __init__(self, owner: _Gradients, parameters: Sequence[Parameter]) -> None:
        self.owner = owner
        self.parameters = parameters
        self.has_flags = parameters[0] is owner.parameters[0]
        start = owner.offset + parameters[0]._span.start
        stop = owner.offset + parameters[-1]._span.stop
        if self.has_flags:
            start = 0
        self.array = owner.array[start:stop]


def _buckets_of(gradients: _Gradients, sizes: BucketSizes) -> list[_Bucket]:
    """Cut the gradients into buckets, and return those in the order that they are sent."""
    buckets = []
    members: list[Parameter] = []
    size = 0
    limit = sizes.first_layers
    for each in gradients.parameters:
        members.append(each)
        size += each.array.nbytes
        if size >= limit:
            buckets.append(_Bucket(gradients, members))
            members = []
            size = 0
            limit = sizes.others
    if members:
        buckets.append(_Bucket(gradients, members))
    return buckets[::-1]


class Reducer:
    """Listens to a model's parameters during backward, and averages their gradients.

    All ranks send the buckets in the same order, whichever parameters they have used.
    """

    def __init__(
        self, named: dict[str, Parameter], group: Group, sizes: BucketSizes, strict: bool
    ) -> None:
        self.order = next(_serial_numbers)
        self.syncing = True  # false inside DataParallel.no_sync
        self.joining = False  # true inside DataParallel.join
        self._named = named
        self._group = group
        self._strict = strict
        self._gradients = [_Gradients(each, group) for each in by_dtype_and_place(named.values())]
        self.buffers = [each.buffer for each in self._gradients]
        self._buckets: list[_Bucket] = []
        for gradients in self._gradients:
            self._buckets += _buckets_of(gradients, sizes)
        self._reset()
        for parameter in named.values():
            parameter._listener = self

    def _reset(self) -> None:
        """Prepare for the next backward pass."""
        self._arrived: set[int] = set()  # ids of the parameters that the pass has reached
        self._lacking: set[int] = set()  # ids of the parameters that had no gradient on this rank
        self._tasks: list[Any] = []
        self._flag_tasks: list[Any] = []
        self._buckets_sent = 0
        self._active_ranks = self._group.size  # how many ranks take this step

    def on_gradient(self, leaf: Parameter) -> None:
        if not self.syncing:
            return
        if self.joining and not self._arrived:
            self._active_ranks = self._count_active_ranks(is_active=True)
        self._arrived.add(id(leaf))
        # The last bucket is left for the end of the pass, because a blocking call is quicker.
        while self._buckets_sent < len(self._buckets) - 1 and self._is_next_bucket_complete():
            self._send_next_bucket(wait=False)

    def on_end(self) -> None:
        if not self.syncing:
            return
        arrived = self._arrived
        self._finish()
        if not self._strict:
            return
        unused = [
            name for name, each in self._named.items() if each.trainable and id(each) not in arrived
        ]
        if unused:
            raise Error(f"with strict=True, every parameter needs a gradient: {', '.join(unused)}")

    def on_failure(self, error: BaseException) -> None:
        # The other ranks would take the next pass's first bucket for the rest of this one.
        if self._buckets_sent and interrupts.is_interrupt(error):
            self._group._state.main_backend.abandon(error)
        self._reset()

    def take_empty_step(self) -> bool:
        """Send zeros in the other ranks' next step, on a rank that has run out of input.

        Return False instead if all other ranks have run out too.
        """
        self._active_ranks = self._count_active_ranks(is_active=False)
        if self._active_ranks == 0:
            return False
        for each in self._named.values():
            each.clear_grad(set_to_zero=False)
        self._finish()
        return True

    def _count_active_ranks(self, is_active: bool) -> int:
        return int(self._group.all_reduce(np.array(int(is_active))))

    def _is_next_bucket_complete(self) -> bool:
        parameters = self._buckets[self._buckets_sent].parameters
        return all(id(each) in self._arrived or each.stop_gradient for each in parameters)

    def _send_next_bucket(self, wait: bool) -> None:
        bucket = self._buckets[self._buckets_sent]
        self._buckets_sent += 1
        self._fill_gaps(bucket)
        if bucket.has_flags:
            self._write_flags(bucket.owner)
        if wait:
            self._group.all_reduce(bucket.array, "avg")
        else:
            with interrupts.deferred:
                task = self._group.all_reduce(bucket.array, "avg", wait=False)
                task._needs_no_warning = True  # Only a pass that has failed does not wait for it.
            self._tasks.append(task)
        if bucket.has_flags and bucket.owner.on_gpu:
            task = self._group.all_reduce(bucket.owner.flags, "max", wait=False)
            task._needs_no_warning = True  # Whatever fails it also fails the gradients' call.
            self._flag_tasks.append(task)

    def _fill_gaps(self, bucket: _Bucket) -> None:
        """Write zeros for the missing gradients, with one pass for each run of neighbours."""
        gradients = bucket.owner.buffer.gradients
        runs = itertools.groupby(bucket.parameters, lambda each: each._grad_state == GRAD_WRITTEN)
        for is_written, run in runs:
            if is_written:
                continue
            missing = list(run)
            with working_on(gradients):
                gradients[missing[0]._span.start : missing[-1]._span.stop] = 0
            for each in missing:
                if each._grad_state == GRAD_NONE:
                    self._lacking.add(id(each))
                each._grad_state = GRAD_WRITTEN

    def _write_flags(self, gradients: _Gradients) -> None:
        if gradients.on_gpu:  # The previous step's call may still be writing to the old flags.
            gradients.flags = np.empty_like(gradients.flags)
        gradients.flags[...] = 1
        if self._lacking:
            for index, each in enumerate(gradients.parameters):
                if id(each) in self._lacking:
                    gradients.flags[index] = 0

    def _finish(self) -> None:
        """Send the remaining buckets, and wait until all gradients are averaged."""
        try:
            while self._buckets_sent < len(self._buckets):
                self._send_next_bucket(wait=True)
            for task in self._tasks:
                task.wait()
            if self._active_ranks != self._group.size:
                # The average has counted the zeros of the ranks that are out of input.
                for buffer in self.buffers:
                    with working_on(buffer.gradients):
                        buffer.gradients *= self._group.size / self._active_ranks
            if self._lacking:  # Otherwise every flag is set, whatever the other ranks have.
                self._read_flags()
        except BaseException as error:
            self.on_failure(error)
            raise
        self._reset()

    def _read_flags(self) -> None:
        """Remove the gradient of each parameter that had one on no rank."""
        for task in self._flag_tasks:
            task.wait()
        for gradients in self._gradients:
            for each, flag in zip(gradients.parameters, gradients.flags, strict=True):
                if flag:
                    each._grad_state = GRAD_WRITTEN
                else:
                    each._grad_state = GRAD_NONE
