"""Everything that a Group uses during one generation, and that is replaced in the next."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from oarlock import interrupts
from oarlock.kernels import call_log
from oarlock.kernels.arrays.host import on_gpu
from oarlock.kernels.backends import selection
from oarlock.kernels.backends.base import Backend, Incomplete
from oarlock.kernels.backends.selection import TransportOptions
from oarlock.kernels.calls import Call, Site, caller, is_on_behalf
from oarlock.kernels.cancellation import GroupDropped
from oarlock.kernels.inbox import Envelope
from oarlock.kernels.observation import Diversion
from oarlock.kernels.p2p import Messages
from oarlock.kernels.peers.members import Members
from oarlock.kernels.subgroups import name_for
from oarlock.kernels.validation import INVALID
from oarlock.kernels.work_queue import Work, WorkQueue, WorkQueues

if TYPE_CHECKING:
    from oarlock.kernels.backends.nccl.backend import Nccl

# This checks the arguments of a call that was made at a site, and returns the call's work.
Prepare = Callable[[Site], Work]


class GroupState:
    """A group's backends, messages and queues. All members make theirs together.

    The exception is a group that the job's rank `missing_rank` no longer has. Nobody is waited for
    then, and the group can only pass messages.
    """

    @interrupts.defer
    def __init__(
        self,
        members: Members,
        options: TransportOptions,
        call: Call,
        missing_rank: int | None = None,
    ) -> None:
        self.members = members
        self.options = options
        self.backend: Backend  # for arrays on the CPU, and for everything that is not an array
        if missing_rank is None:
            self.backend = selection.connect(members, options, call)
        else:
            self.backend = Incomplete(members, missing_rank)
        # While collectives are queued, the shortcuts are diverted, so that they cannot overtake.
        self.diversion = Diversion(self.backend.divert)
        self.queue = WorkQueue(on_queued=self.diversion.on_queued)
        self.other_queues = WorkQueues()  # for work that must not hold up the collectives
        self.gpu: Nccl | None = None
        if options.gpu is not None and missing_rank is None:
            self.gpu = selection.connect_gpus(self.backend, self.queue, options.gpu, call)
        self.messages = Messages(members, self.main_backend.new_transport())
        self._child_counts: Counter[object] = Counter()
        self.is_traced = call_log.is_tracing()
        self._logs: dict[str, call_log.GroupLog | None] = {}
        if self.is_traced:
            self.log_of(self.backend.name)
        members.directory.track(self)

    @property
    def main_backend(self) -> Backend:
        return self.gpu or self.backend

    @property
    def is_complete(self) -> bool:
        """Whether the group belongs to the present generation, with all of its members."""
        return self.members.directory.dropped is None and not isinstance(self.backend, Incomplete)

    def collective(
        self, kind: str, wait: bool, prepare: Prepare, gpu: "Nccl | None" = None, x: Any = None
    ) -> Any:
        """Check a call now, and do it in its turn. With `gpu`, do it on the stream of `x`."""
        self.check_process()
        self.diversion.on_call()
        if gpu is not None:
            return gpu.perform(x, wait, partial(self._prepare_or_decline, kind, prepare, gpu, x))
        work = self._prepare_or_decline(kind, prepare, self.backend, x)
        if not wait:
            return self.queue.submit(work, self.members.announce_exit)
        return self.queue.run(partial(self._abandon_if_interrupted, work))

    def decline(self, call: Call, reason: str) -> None:
        """Have an invalid collective take its turn, so that the peers' calls fail too."""
        if self.members.size > 1:
            work: Work = partial(self.backend.decline, call, reason)
            if self.is_traced:
                work = self._traced(work, call.kind, self.backend, None)
            self.queue.submit(work, self.members.announce_exit)

    def log_of(self, backend: str) -> call_log.GroupLog | None:
        """Return the log for this group's calls on a backend, which keeps those in one order."""
        if backend not in self._logs:
            self._logs[backend] = call_log.open_group(self.members, backend)
        return self._logs[backend]

    def note_message(self, backend: str) -> None:
        if log := self.log_of(backend):
            log.note_message()

    def prepare_message(self, call: Call, envelope: Envelope, x: Any, any_shape: bool) -> Work:
        self.diversion.on_call()
        gpu = self.gpu_for(x) or self.gpu
        if gpu is None:
            return self.messages.prepare(call, envelope, x, any_shape)
        from oarlock.kernels import p2p_gpu  # It imports CuPy.

        return p2p_gpu.prepare(gpu, self.messages, call, envelope, x, any_shape)

    def prepare_object_message(self, call: Call, envelope: Envelope, value: Any) -> Work:
        self.diversion.on_call()
        if self.gpu is None:
            return self.messages.prepare_object(call, envelope, value)
        from oarlock.kernels import p2p_gpu

        return p2p_gpu.prepare_object(self.gpu, self.messages, call, envelope, value)

    def prepare_probe(self, call: Call, envelope: Envelope) -> Work:
        work = self.messages.prepare_probe(call, envelope)
        if self.gpu is None:
            return work
        from oarlock.kernels.backends.nccl import ordering

        return ordering.count_as_pending(work)  # It may have to store an array from a GPU.

    def unpickling(self, work: Work) -> Work:
        """Wrap work that unpickles, so that GPU arrays in the objects go to this rank's GPU."""
        if self.gpu is None:
            return work
        return self.gpu.on_callers_stream(work)

    def gpu_for(self, x: Any) -> "Nccl | None":
        """Return the GPU backend if the array is for it."""
        if (self.gpu is None and self.members.size > 1) or not on_gpu(x):
            return None
        if self.gpu is None:  # A group of one takes any array, whatever its backend.
            _, device = x.__dlpack_device__()
            self.gpu = selection.connect_gpus(self.backend, self.queue, device, Call("", caller()))
        return self.gpu

    def name_child(self, *how: object) -> str:
        """Name a group that is made from this one. Its members get the same name without talking.

        Each member counts the groups that were made in the same way. An interrupt can put those
        counts out of step, so they start again in each generation.
        """
        self.diversion.on_call()
        self._child_counts[how] += 1
        generation = self.members.directory.generation
        return name_for(self.members.name, generation, how, self._child_counts[how])

    def withdraw_child(self, *how: object) -> None:
        """Undo `name_child`, for a call that no other member has met."""
        self._child_counts[how] -= 1

    def members_of_child(self, name: str, ranks: Sequence[int]) -> Members:
        return Members(self.members.directory, name, ranks, self.members.timeout)

    def check_process(self) -> None:
        if os.getpid() != self.members.directory.pid and self.members.size > 1:
            self.backend.refuse("forked")

    def close(self, error: GroupDropped) -> bool:
        """Fail all calls and release everything; see `directory.Resource`."""
        # The GPU backend comes first. If its checks saw the CPU backend fail, they would raise the
        # error in the very thread that is dropping the groups.
        if self.gpu is not None:
            self.gpu.close(error)
        was_in_a_call = self.backend.close(error)
        self.queue.close()
        self.other_queues.close()
        self.messages.close()
        return was_in_a_call

    def join(self, deadline: float) -> None:
        self.queue.join(deadline)
        self.other_queues.join(deadline)
        self.messages.join(deadline)

    def _prepare_or_decline(self, kind: str, prepare: Prepare, backend: Backend, x: Any) -> Work:
        site = caller()
        try:
            work = prepare(site)
        except INVALID as error:
            if not interrupts.is_interrupt(error):
                self.decline(Call(kind, site), str(error))
            raise
        if self.is_traced:
            return self._traced(work, kind, backend, x)
        return work

    def _traced(self, work: Work, kind: str, backend: Backend, x: Any) -> Work:
        log = self.log_of(backend.name)
        if log is None or is_on_behalf():  # PyTorch's backend logs the call that this is a step of.
            return work
        return call_log.logged(log, kind, x, work)

    def _abandon_if_interrupted(self, work: Work) -> Any:
        """Do a call's work. An interrupt between two of its steps puts this rank out of step."""
        try:
            return work()
        except BaseException as error:
            if self.members.size > 1 and interrupts.is_interrupt(error):
                self.backend.abandon(error)
            raise
