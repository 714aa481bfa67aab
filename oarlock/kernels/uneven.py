"""The all-to-all whose blocks differ in size. It is made of messages, on any backend."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock.errors import CollectiveMismatch
from oarlock.kernels.arrays import host
from oarlock.kernels.calls import Call, Site
from oarlock.kernels.inbox import Envelope
from oarlock.kernels.p2p import Context
from oarlock.kernels.state import GroupState
from oarlock.kernels.work_queue import Work

# One tag is enough, because the collectives of a group take turns and each receives all its blocks.
_ENVELOPE = Envelope(Context.COLLECTIVE, 0)


class _Prepared(NamedTuple):
    call: Call
    work: Work


def prepare_all_to_all(
    state: GroupState, blocks: Sequence[Any], out: Sequence[Any], any_shape: bool, site: Site
) -> Work:
    """Prepare to send `blocks[i]` to rank i, and to receive that rank's block into `out[i]`."""
    size = state.members.size
    if not len(blocks) == len(out) == size:
        raise ValueError(f"all_to_all needs {size} arrays to send and {size} to fill")
    call = Call("all_to_all_v", site)
    # The blocks are sent from copies, because `out` may overlap them and is filled meanwhile.
    copies = [_prepare_copy(block) for block in blocks]
    sends = _prepare_messages(state, call, "send", copies, any_shape)
    recvs = _prepare_messages(state, call, "recv", out, any_shape)

    def work() -> Sequence[Any]:
        # A rank that has made another call, or an invalid one, is found before any block moves.
        state.backend.run(call.part("barrier"))
        try:
            for block, copy in zip(blocks, copies, strict=True):
                if not host.on_gpu(block):
                    copy[...] = host.as_array(block)
            mismatches = _exchange(state, sends, recvs)
        except BaseException as error:
            state.backend.abandon(error)
            raise
        if mismatches:
            raise mismatches[0]
        return out

    return work


def _prepare_copy(block: Any) -> Any:
    """Return an array to send in place of a block.

    A GPU's copy is made at once, in the order of the caller's stream. On the host an earlier call
    may still be writing the block, so the copy is filled only when this call's turn has come.
    """
    if host.on_gpu(block):
        return block.copy()
    array = host.as_array(block)
    return np.empty(array.shape, array.dtype)


def _prepare_messages(
    state: GroupState, whole: Call, kind: str, arrays: Sequence[Any], any_shape: bool
) -> list[_Prepared]:
    prepared = []
    for rank, array in enumerate(arrays):
        call = Call(kind, whole.site, root=rank, whole=whole)
        prepared.append(_Prepared(call, state.prepare_message(call, _ENVELOPE, array, any_shape)))
    return prepared


def _exchange(
    state: GroupState, sends: list[_Prepared], recvs: list[_Prepared]
) -> list[CollectiveMismatch]:
    """Move all blocks. One that does not fit stops no other, so the ranks stay in step."""
    tasks = [state.messages.submit(send.call, _ENVELOPE, send.work) for send in sends]
    for task in tasks:
        task._needs_no_warning = True  # If a recv fails first, its error speaks for the sends too.
    mismatches = []
    for recv in recvs:
        try:
            recv.work()
        except CollectiveMismatch as mismatch:
            mismatches.append(mismatch)
    for task in tasks:
        task.wait()
    return mismatches
