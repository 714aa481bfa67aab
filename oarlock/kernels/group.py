"""The calls that users make. Each is checked at once, and then done in its turn.

group.pyi gives type checkers the precise types, which depend on `wait`. Keep the two in step.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import MethodType
from typing import Any

import numpy as np

from oarlock import interrupts
from oarlock.errors import CollectiveMismatch
from oarlock.kernels import arguments, calls, message_notes, objects, subgroups, uneven
from oarlock.kernels.arrays.host import as_array, framework_of, on_gpu
from oarlock.kernels.calls import ANY_SOURCE, Call, Site, caller, root_name
from oarlock.kernels.generations import GroupRegistry
from oarlock.kernels.inbox import Envelope
from oarlock.kernels.p2p import Context
from oarlock.kernels.peers.members import Members
from oarlock.kernels.state import GroupState
from oarlock.kernels.subgroups import SplitChoice
from oarlock.kernels.validation import INVALID, check_rank, check_tag
from oarlock.kernels.work_queue import Work

# A backend may replace these methods with faster ones of its own.
_REPLACEABLE = (*calls.IN_PLACE, *calls.DEALING, "all_gather", "gather", "barrier")
_REPLACEABLE += ("send", "recv", "_try_shortcut")


class Group:
    """Ranks that make the same collective calls in the same order. `oarlock.init()` makes one.

    With `wait=False` a call returns a `Task`. Leave the call's arrays alone until that is done.
    """

    def __init__(self, state: GroupState, registry: GroupRegistry, local_rank: int) -> None:
        self.rank = state.members.rank
        self.size = state.members.size
        self.ranks = state.members.ranks  # each member's rank in the job
        self.local_rank = local_rank
        self.backend = state.main_backend.name
        self._registry = registry
        self._attach(state)

    # On most backends, the array methods below run only for calls that the backend's own, faster
    # versions pass on. `_attach` puts those in front of them.

    def all_reduce(self, x: Any, op: str = "sum", *, wait: bool = True) -> Any:
        """Combine `x` over all ranks, in place, and return it. `op`: sum, max, min, prod or avg."""
        return self._on_array("all_reduce", wait, x, op)

    def reduce(self, x: Any, dst: int = 0, op: str = "sum", *, wait: bool = True) -> Any:
        """Do what `all_reduce` does, but change only rank `dst`'s `x`."""
        return self._on_array("reduce", wait, x, op, dst)

    def broadcast(self, x: Any, src: int = 0, *, wait: bool = True) -> Any:
        """Overwrite `x` with rank `src`'s, and return it."""
        return self._on_array("broadcast", wait, x, root=src)

    def all_gather(self, x: Any, *, out: Any = None, wait: bool = True) -> Any:
        """Return every rank's `x`, in one array of shape `(size, *x.shape)`."""
        return self._on_array("all_gather", wait, x, out=out)

    def gather(self, x: Any, dst: int = 0, *, out: Any = None, wait: bool = True) -> Any:
        """Return what `all_gather` does on rank `dst`, and None on the other ranks."""
        return self._on_array("gather", wait, x, root=dst, out=out)

    def reduce_scatter(self, x: Any, op: str = "sum", *, out: Any = None, wait: bool = True) -> Any:
        """Combine `x` over all ranks, and return this rank's block of axis 0."""
        return self._on_array("reduce_scatter", wait, x, op, out=out)

    def scatter(self, x: Any, src: int = 0, *, out: Any = None, wait: bool = True) -> Any:
        """Return this rank's block of axis 0 of rank `src`'s `x`. The other ranks may pass None."""
        state = self._state
        if state.gpu_for(x) or state.gpu:
            return _scatter_from_cpu_or_gpu(state, wait, x, src, out)
        prepare = partial(arguments.prepare_scatter, state.backend, x, src, out)
        return state.collective("scatter", wait, prepare, None, x)

    def all_to_all(self, x: Any, *, out: Any = None, wait: bool = True) -> Any:
        """Send block i of axis 0 to rank i. Block i of the result is the one from rank i."""
        return self._on_array("all_to_all", wait, x, out=out)

    def all_gather_v(self, x: Any, *, out: Any = None, wait: bool = True) -> Any:
        """Return a list of every rank's `x`. The arrays may differ in the length of axis 0."""
        return uneven.collective(self._state, "all_gather_v", wait, x, 0, out)

    def gather_v(self, x: Any, dst: int = 0, *, out: Any = None, wait: bool = True) -> Any:
        """Return what `all_gather_v` does on rank `dst`, and None on the other ranks."""
        return uneven.collective(self._state, "gather_v", wait, x, dst, out)

    def scatter_v(self, blocks: Any, src: int = 0, *, out: Any = None, wait: bool = True) -> Any:
        """Return this rank's array from rank `src`'s list. The other ranks may pass None."""
        return uneven.collective(self._state, "scatter_v", wait, blocks, src, out)

    def all_to_all_v(self, blocks: Any, *, out: Any = None, wait: bool = True) -> Any:
        """Send `blocks[i]` to rank i, and return a list of the blocks that came, by rank."""
        return uneven.collective(self._state, "all_to_all_v", wait, blocks, 0, out)

    def barrier(self, *, wait: bool = True) -> Any:
        """Wait until every rank has called it."""
        state = self._state

        def prepare(site: Site) -> Work:
            return partial(state.backend.run, Call("barrier", site))

        return state.collective("barrier", wait, prepare)

    def send(self, x: Any, dst: int, tag: int = 0, *, wait: bool = True) -> Any:
        """Send `x` to rank `dst`'s next `recv` with this tag. Past 64 KiB it may wait for that."""
        return self._send(x, dst, tag, wait=wait)

    def recv(
        self, x: Any = None, src: int | None = None, tag: int = 0, *, wait: bool = True
    ) -> Any:
        """Overwrite `x` with the next array from rank `src` that has this tag, and return it.

        With `src=None` the array may come from any rank. With `x=None` it goes into a new array.
        """
        return self._recv(x, src, tag, wait=wait)

    def probe(self, src: int | None = None, tag: int | None = 0, *, wait: bool = True) -> Any:
        """Wait for a message, and return its `src`, `tag`, `shape` and `dtype`. The message stays.

        With `tag=None` it may have any tag.
        """
        state = self._state
        return _message(state, "probe", src, tag, Context.USER, wait, state.prepare_probe)

    def send_object(self, obj: Any, dst: int, tag: int = 0, *, wait: bool = True) -> Any:
        """Send an object to rank `dst`. Objects and arrays with one tag share one order."""
        state = self._state
        prepare = partial(state.prepare_object_message, value=obj)
        return _message(state, "send", dst, tag, Context.USER, wait, prepare)

    def recv_object(self, src: int | None = None, tag: int = 0, *, wait: bool = True) -> Any:
        """Return the next object with this tag from rank `src`, or with None from any rank."""
        state = self._state
        prepare = partial(state.prepare_object_message, value=None)
        return _message(state, "recv", src, tag, Context.USER, wait, prepare)

    def all_gather_object(self, obj: Any, *, wait: bool = True) -> Any:
        """Return a list of every rank's object."""
        state = self._state

        def prepare(site: Site) -> Work:
            call = Call("all_gather_object", site)
            data = objects.dumps(obj)
            return state.unpickling(partial(objects.all_gather, state.backend, call, data))

        return state.collective("all_gather_object", wait, prepare)

    def broadcast_object(self, obj: Any, src: int = 0, *, wait: bool = True) -> Any:
        """Return rank `src`'s object."""
        state = self._state

        def prepare(site: Site) -> Work:
            call = Call("broadcast_object", site, root=check_rank("src", src, self.size))
            data = b""
            if call.root == self.rank:
                data = objects.dumps(obj)
            return state.unpickling(partial(objects.broadcast, state.backend, call, obj, data))

        return state.collective("broadcast_object", wait, prepare)

    def gather_object(self, obj: Any, dst: int = 0, *, wait: bool = True) -> Any:
        """Return a list of every rank's object on rank `dst`, and None on the other ranks."""
        state = self._state
        prepare = partial(uneven.prepare_gather_object, state, obj, dst)
        return state.collective("gather_object", wait, prepare)

    def scatter_object(self, objs: Any, src: int = 0, *, wait: bool = True) -> Any:
        """Return this rank's object from rank `src`'s list. The other ranks may pass None."""
        state = self._state
        prepare = partial(uneven.prepare_scatter_object, state, objs, src)
        return state.collective("scatter_object", wait, prepare)

    def split(self, color: int | str | None, key: float = 0, *, wait: bool = True) -> Any:
        """Return the group of the ranks with this `color`, ordered by `key` and then by rank.

        Every rank calls it. With the color None a rank joins no group, and gets None.
        """
        state = self._state

        def prepare(site: Site) -> Work:
            choice = objects.dumps(subgroups.check_split(color, key))
            return partial(self._split, state, Call("split", site), color, choice)

        return state.collective("split", wait, prepare)

    @interrupts.defer
    def subgroup(self, ranks: Iterable[int], *, wait: bool = True) -> Any:
        """Return the group of these ranks, in this order. Only they call it."""
        state = self._state
        state.check_process()
        job_ranks = subgroups.check_subgroup(ranks, state.members)
        call = Call("subgroup", caller(), detail=f"ranks of the job {job_ranks}")
        members = state.members_of_child(state.name_child(*sorted(job_ranks)), job_ranks)

        def work() -> Group:
            try:
                subgroups.await_same_call(members, call, members.name)
            except BaseException as error:
                if wait and not isinstance(error, CollectiveMismatch):
                    state.withdraw_child(*sorted(job_ranks))
                raise
            return self._make_child(members, call)

        if wait:
            return work()
        return state.other_queues.submit(members.name, work, state.members.announce_exit)

    def empty(self, shape: int | Sequence[int], dtype: Any = float, *, wait: bool = True) -> Any:
        """Return an array that `all_reduce` needs no copy of, on one host. Every rank calls it."""
        state = self._state
        prepare = partial(arguments.prepare_empty, state.backend, shape, dtype)
        return state.collective("empty", wait, prepare)

    def __repr__(self) -> str:
        return f"<oarlock.Group rank {self.rank} of {self.size} on {self.backend}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Group belongs to its process; call oarlock.init() in each rank")

    # PyTorch's backend uses the next two methods. A `context` keeps its messages apart from the
    # user's. With `any_shape`, a message's two ends need only agree on its size.

    def _send(
        self,
        x: Any,
        dst: int,
        tag: int = 0,
        *,
        wait: bool = True,
        context: Context = Context.USER,
        any_shape: bool = False,
    ) -> Any:
        """Send `x` to rank `dst`'s next `_recv` from this one that has the same tag."""
        if self._try_shortcut(True, _viewed(x), dst, tag, context, any_shape, wait):
            return None if wait else _finished_task()
        state = self._state
        prepare = partial(state.prepare_message, x=x, any_shape=any_shape)
        return _message(state, "send", dst, tag, context, wait, prepare)

    def _recv(
        self,
        x: Any,
        src: int | None,
        tag: int = 0,
        *,
        wait: bool = True,
        context: Context = Context.USER,
        any_shape: bool = False,
        with_src: bool = False,
    ) -> Any:
        """Do what `recv` does. With `with_src`, the result is the array and the sender's rank."""
        if self._try_shortcut(False, _viewed(x), src, tag, context, any_shape, wait):
            return (x, src) if with_src else x
        state = self._state

        def prepare(call: Call, envelope: Envelope) -> Work:
            work = state.prepare_message(call, envelope, x, any_shape)
            if with_src:
                return state.messages.with_source(work)
            return work

        return _message(state, "recv", src, tag, context, wait, prepare)

    def _try_shortcut(self, *_: object) -> bool:
        """Say that C has not done a message. Where it can, `Messenger.attempt` hides this."""
        return False

    def _attach(self, state: GroupState) -> None:
        """Start to use the state of a new generation.

        A method above reads `_state` only once, so a call stays in the generation that it began in.
        """
        self._state = state
        # The general methods cost several times as much as a small all-reduce does. So a backend's
        # shortcuts hide them, as attributes of this object.
        general = {name: MethodType(getattr(Group, name), self) for name in _REPLACEABLE}
        for name in _REPLACEABLE:
            vars(self).pop(name, None)
        if not state.is_traced:  # The shortcuts log nothing.
            vars(self).update(state.main_backend.shortcuts(general))
            vars(self).update(state.messages.shortcuts(general))

    def _on_array(
        self, kind: str, wait: bool, x: Any, op: Any = "sum", root: Any = 0, out: Any = None
    ) -> Any:
        state = self._state
        gpu = state.gpu_for(x)
        prepare = partial(arguments.prepare, gpu or state.backend, kind, x, op, root, out)
        return state.collective(kind, wait, prepare, gpu, x)

    @interrupts.defer
    def _split(self, state: GroupState, call: Call, color: Any, choice: bytes) -> "Group | None":
        choices: list[SplitChoice] = objects.all_gather(state.backend, call, choice)
        # A rank may have given up after it sent its choice. Only those that go on join the barrier.
        interrupts.postpone()
        state.backend.run(call.part("barrier"))
        name = state.name_child("split")
        if color is None:
            return None
        job_ranks = subgroups.ranks_with_color(color, choices, state.members)
        return self._make_child(state.members_of_child(f"{name} {job_ranks[0]}", job_ranks), call)

    def _make_child(self, members: Members, call: Call) -> "Group":
        try:
            state = GroupState(members, self._state.options, call)
        except BaseException as error:
            if interrupts.is_interrupt(error):
                members.give_up()
            raise
        child = Group(state, self._registry, self.local_rank)
        self._registry.add(child)
        return child


def _viewed(x: Any) -> Any:
    """Return a tensor's memory as a NumPy array, for the shortcuts. Leave all else as it is."""
    if type(x) is np.ndarray or not framework_of(x) or on_gpu(x):
        return x
    try:
        return as_array(x)
    except TypeError as error:  # The general way raises it again, and tells the other rank.
        if interrupts.is_interrupt(error):
            raise
        return x


@interrupts.defer
def _finished_task() -> Any:
    from oarlock.kernels.tasks import Task  # Few scripts need it, and importing it takes 10 ms.

    task: Task[None] = Task()
    task.set_result(None)
    return task


def _message(
    state: GroupState,
    kind: str,
    peer: Any,
    tag: Any,
    context: Context,
    wait: bool,
    prepare: Callable[[Call, Envelope], Work],
) -> Any:
    """Check a send, a recv or a probe now, and do it in its turn."""
    state.check_process()
    if peer is None and kind != "send":
        peer = ANY_SOURCE
    else:
        peer = check_rank(root_name(kind), peer, state.members.size)
    if tag is not None or kind != "probe":
        tag = check_tag(tag)
    envelope = Envelope(context, tag)
    call = Call(kind, caller(), root=peer, detail=message_notes.detail_of(tag))
    if state.is_traced:
        state.note_message(state.backend.name)
    try:
        work = prepare(call, envelope)
    except INVALID as error:
        if not interrupts.is_interrupt(error):
            state.messages.decline(call, envelope, str(error))
        raise
    if wait:
        return state.messages.run(call, envelope, work)
    return state.messages.submit(call, envelope, work)


def _scatter_from_cpu_or_gpu(state: GroupState, wait: bool, x: Any, src: Any, out: Any) -> Any:
    """Scatter in a group that has GPUs, where only the source knows which backend is needed.

    GPU work must be queued by its caller. So every rank waits for the layout, even without `wait`.
    """
    gpu = state.gpu
    assert gpu is not None
    memory = state.backend.memory
    if on_gpu(x):
        memory = gpu.memory
    with gpu.memory.working_on(gpu.device, None):
        prepare = partial(arguments.prepare_scatter_layout, state.backend, memory, x, src)
        layout = state.collective("scatter", True, prepare)
    if on_gpu(x) != layout.on_gpu:
        x = None  # It is not the source, and cannot serve as a model for the result either.
    if not layout.on_gpu:
        prepare = partial(arguments.prepare_scatter_blocks, state.backend, layout, x, src, out)
        return state.collective("scatter", wait, prepare)
    owner_of_stream = x
    if on_gpu(out):
        owner_of_stream = out
    prepare = partial(arguments.prepare_scatter_blocks, gpu, layout, x, src, out)
    return state.collective("scatter", wait, prepare, gpu, owner_of_stream)
