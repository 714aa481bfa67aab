"""The collectives whose blocks differ in length. They are made of messages, on any backend.

Each has three stages. The ranks first tell each other the lengths of their blocks, which also
compares their calls. Then they make room for what they will get, and confirm that they could. Only
then do blocks move, so a mistake on any rank is reported on all of them and changes nothing.
"""

import pickle
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from oarlock import interrupts
from oarlock.kernels import calls, objects
from oarlock.kernels.arrays import dtypes, host
from oarlock.kernels.calls import Call, Site
from oarlock.kernels.inbox import Envelope
from oarlock.kernels.p2p import Context
from oarlock.kernels.state import GroupState
from oarlock.kernels.validation import INVALID, check_rank
from oarlock.kernels.work_queue import Work

# One tag is enough, because the collectives of a group take turns and each receives all its blocks.
_ENVELOPE = Envelope(Context.COLLECTIVE, 0)

# These calls take a block for each rank. The others take one block, which every receiver gets.
_DEALING = "all_to_all_v", "scatter_v"


class _Offer(NamedTuple):
    """What a rank tells the others about its blocks."""

    dtype: dtypes.DType
    row_shape: tuple[int, ...]  # a block's shape after axis 0
    lengths: list[int]  # each block's axis 0
    on_gpu: bool

    def __str__(self) -> str:
        return f"{calls.name_dtype(self.dtype)}[{', '.join(map(str, ['*', *self.row_shape]))}]"


def collective(state: GroupState, kind: str, wait: bool, x: Any, root: Any, out: Any) -> Any:
    """Check one of the four calls now, and do it in its turn. `x` is its block or its blocks."""
    return state.collective(kind, wait, partial(_prepare, state, kind, x, root, out))


def _prepare(state: GroupState, kind: str, x: Any, root: Any, out: Any, site: Site) -> Work:
    root = check_rank(calls.root_name(kind), root, state.members.size)
    exchange = _Exchange(state, Call(kind, site, root=root), x, out)
    if exchange.gpu is None:
        exchange.check()
        return exchange.run
    with exchange.gpu.memory.working_on(exchange.gpu.device, exchange.model):
        exchange.check()
        return exchange.gpu.around_messages(exchange.run)


def prepare_gather_object(state: GroupState, value: Any, dst: Any, site: Site) -> Work:
    """Prepare a `gather_v` of the ranks' pickles."""
    whole = Call("gather_object", site, root=check_rank("dst", dst, state.members.size))
    gather = _prepare_for_pickles(state, "gather_v", whole, _pickled(value))

    def work() -> list[Any] | None:
        pickles = gather()
        if pickles is None:
            return None
        return [pickle.loads(data) for data in pickles]

    return state.unpickling(work)


def prepare_scatter_object(state: GroupState, values: Any, src: Any, site: Site) -> Work:
    """Prepare a `scatter_v` of the source's pickles."""
    whole = Call("scatter_object", site, root=check_rank("src", src, state.members.size))
    pickles = [_pickled(None)]  # This only tells the other ranks to receive on the host.
    if whole.root == state.members.rank:
        pickles = [_pickled(value) for value in _one_for_each_rank("objs", values, state)]
    scatter = _prepare_for_pickles(state, "scatter_v", whole, pickles)
    return state.unpickling(lambda: pickle.loads(scatter()))


def _prepare_for_pickles(state: GroupState, kind: str, whole: Call, x: Any) -> Work:
    exchange = _Exchange(state, whole.part(kind, root=whole.root), x, None)
    exchange.check()
    return exchange.run


def _pickled(value: Any) -> host.Array:
    return np.frombuffer(objects.dumps(value), np.uint8)


class _Exchange:
    """One call on one rank. `check` runs when the call is made, and `run` when its turn comes."""

    def __init__(self, state: GroupState, call: Call, x: Any, out: Any) -> None:
        self._state = state
        self._call = call
        self._rank = state.members.rank
        everyone = range(state.members.size)

        # These are the ranks that this one sends a block to, and those that it gets one from.
        self._receivers = []
        if calls.gives(call, self._rank):
            self._receivers = [rank for rank in everyone if calls.takes(call, rank)]
        self._senders = []
        if calls.takes(call, self._rank):
            self._senders = [rank for rank in everyone if calls.gives(call, rank)]

        self._blocks = []
        if call.kind not in _DEALING:
            self._blocks = [x]
        elif self._receivers:
            self._blocks = _one_for_each_rank("blocks", x, state)
        self._out = []
        if out is not None and call.kind == "scatter_v":
            self._out = [out]
        elif out is not None and self._senders:
            self._out = _one_for_each_rank("out", out, state)

        # New arrays are of this one's library, and are where it is.
        self.model = next(iter(self._blocks + self._out), None)
        if self.model is None and isinstance(x, list | tuple) and x:
            self.model = x[0]
        self.gpu = state.gpu_for(self.model)
        if self.model is None:  # The source of the scatter may turn out to use its GPU.
            self.gpu = state.gpu
        self._memory = (self.gpu or state.backend).memory

    def check(self) -> None:
        self._sources = [self._memory.as_array(block) for block in self._blocks]
        self._targets = [self._memory.as_array(block) for block in self._out]
        for target in self._targets:
            self._memory.check_writable(target)
        self._offer = None
        if self._sources:
            self._offer = _describe(self._call, self._sources)
        if self._call.kind != "scatter_v":  # There, only the source knows the dtype and the shape.
            self._call = self._call._replace(detail=str(self._offer))

    def run(self) -> Any:
        backend = self._state.backend
        offers = objects.all_gather(backend, self._call, objects.dumps(self._offer))
        try:
            if self.gpu is not None:
                self.gpu.await_earlier_calls()
            self._make_room([offers[sender] for sender in self._senders])
        except BaseException as error:
            if isinstance(error, INVALID) and not interrupts.is_interrupt(error):
                backend.decline(self._call, str(error))
            else:
                backend.abandon(error)
            raise
        backend.run(self._call.part("barrier"))
        try:
            self._move_blocks()
        except BaseException as error:
            backend.abandon(error)
            raise
        if not self._senders:
            return None
        if self._call.kind == "scatter_v":
            return self._out[0]
        return self._out

    def _make_room(self, offers: list[_Offer]) -> None:
        """Make an array for the block of each offer, or check that `out` has one that fits."""
        shapes = [(self._share(offer.lengths, self._rank), *offer.row_shape) for offer in offers]
        if self._out:
            for sender, target, offer, shape in zip(
                self._senders, self._targets, offers, shapes, strict=True
            ):
                if target.shape != shape or dtypes.native(target.dtype) != offer.dtype:
                    raise ValueError(
                        f"the block from rank {sender} is {offer.dtype}{list(shape)}, so its array "
                        f"in out must be that too, not {target.dtype}{list(target.shape)}"
                    )
            self._sources = [self._apart_from_targets(source) for source in self._sources]
            return
        for offer, shape in zip(offers, shapes, strict=True):
            memory = self._memory
            if self.model is None and not offer.on_gpu:
                memory = host
            self._targets.append(memory.empty(shape, offer.dtype))
            self._out.append(memory.like(self.model, self._targets[-1]))

    def _apart_from_targets(self, source: Any) -> Any:
        """Return a copy of a block if it could be overwritten before it has been sent."""
        if any(self._memory.may_overlap(source, target) for target in self._targets):
            return source.copy()
        return source

    def _move_blocks(self) -> None:
        """Meet each rank in turn. Every round pairs the ranks off, so none waits in a circle."""
        outgoing = {rank: self._share(self._sources, rank) for rank in self._receivers}
        incoming = dict(zip(self._senders, self._targets, strict=True))
        if self._rank in outgoing:
            incoming[self._rank][...] = outgoing[self._rank]
        size = self._state.members.size
        for turn in range(size):
            peer = (turn - self._rank) % size
            if self._rank < peer:
                self._move("send", peer, outgoing.get(peer))
                self._move("recv", peer, incoming.get(peer))
            elif self._rank > peer:
                self._move("recv", peer, incoming.get(peer))
                self._move("send", peer, outgoing.get(peer))

    def _move(self, kind: str, peer: int, array: Any) -> None:
        if array is None or not array.nbytes:
            return
        call = Call(kind, self._call.site, root=peer, whole=self._call)
        work = self._state.prepare_message(call, _ENVELOPE, array, False)
        self._state.messages.run(call, _ENVELOPE, work)

    def _share(self, by_block: list[Any], receiver: int) -> Any:
        """Given an item for each of a rank's blocks, return that of the block for the receiver."""
        if self._call.kind in _DEALING:
            return by_block[receiver]
        return by_block[0]


def _one_for_each_rank(name: str, items: Any, state: GroupState) -> list[Any]:
    size = state.members.size
    if not isinstance(items, Iterable):
        raise TypeError(f"{name} must be a list of {size} items, not {type(items).__name__}")
    listed = list(items)
    if len(listed) != size:
        raise ValueError(f"{name} needs {size} items, one for each rank, and has {len(listed)}")
    return listed


def _describe(call: Call, blocks: list[Any]) -> _Offer:
    """Check that a rank's blocks differ only in length, and return their description."""
    first = blocks[0]
    dtypes.check_movable(first.dtype)
    dtype = dtypes.native(first.dtype)
    for block in blocks:
        if not block.ndim:
            raise ValueError(f"{call.kind} needs arrays with an axis 0; pass x.reshape(1)")
        if dtypes.native(block.dtype) != dtype or block.shape[1:] != first.shape[1:]:
            raise ValueError(
                f"the blocks of {call.kind} may differ only in the length of axis 0, unlike "
                f"{first.dtype}{list(first.shape)} and {block.dtype}{list(block.shape)}"
            )
    return _Offer(dtype, first.shape[1:], [len(block) for block in blocks], host.on_gpu(first))
