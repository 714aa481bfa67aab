"""Collectives on Python objects, which are pickled and sent as arrays of bytes.

The receivers do not know how long a pickle is. So the first step carries a *head* of a fixed size,
which holds the length and the first bytes. Only a longer pickle needs a second step for the rest.
"""

import pickle
from typing import Any, NamedTuple

import numpy as np

from oarlock import interrupts
from oarlock.kernels.arrays.host import Array
from oarlock.kernels.backends.base import Backend
from oarlock.kernels.calls import Call

# All of these are in bytes.
_LENGTH_FIELD = 8
_IN_HEAD = 512 - _LENGTH_FIELD
_PAD_UP_TO = 64 << 10  # Pickles up to this size are padded to one length, and gathered in one step.


class _Head(NamedTuple):
    length: int  # of the whole pickle
    start: bytes


def dumps(value: Any) -> bytes:
    """Pickle a value, or raise TypeError."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        if interrupts.is_interrupt(error):
            raise
    with interrupts.deferred:
        import cloudpickle  # It is slower, but it takes lambdas and a notebook's classes.

    try:
        return bytes(cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    except Exception as error:
        if interrupts.is_interrupt(error):
            raise
        raise TypeError(f"cannot pickle this {type(value).__name__}: {error}") from error


def broadcast(backend: Backend, call: Call, value: Any, data: bytes) -> Any:
    """Return the root's `value` on every rank. On the root, `data` is its pickle."""
    packed = _pack_head(data)
    backend.run(call.part("broadcast", packed, root=call.root), packed, packed)
    head = _unpack_head(packed)
    rest = _broadcast_rest(backend, call, call.root, data, head.length)
    if call.root == backend.members.rank:
        return value
    return pickle.loads(head.start + rest)


def all_gather(backend: Backend, call: Call, data: bytes) -> list[Any]:
    """Return every rank's object. `data` is the pickle of this rank's."""
    heads = [_unpack_head(packed) for packed in _gather_rows(backend, call, _pack_head(data))]
    longest = max(head.length for head in heads)
    if longest <= _IN_HEAD:
        rests = [b""] * len(heads)
    elif longest <= _PAD_UP_TO:  # Unpickling ignores the padding.
        padded = np.frombuffer(data.ljust(longest), np.uint8)[_IN_HEAD:]
        rests = [rest.tobytes() for rest in _gather_rows(backend, call, padded)]
    else:
        rests = [
            _broadcast_rest(backend, call, rank, data, head.length)
            for rank, head in enumerate(heads)
        ]
    return [pickle.loads(head.start + rest) for head, rest in zip(heads, rests, strict=True)]


def _gather_rows(backend: Backend, call: Call, mine: Array) -> Array:
    everyones = np.empty((backend.members.size, mine.size), np.uint8)
    backend.run(call.part("all_gather", mine), mine, everyones)
    return everyones


def _broadcast_rest(backend: Backend, call: Call, root: int, data: bytes, length: int) -> bytes:
    """Return the part of the root's pickle that did not fit into its head."""
    if length <= _IN_HEAD:
        return b""
    if root == backend.members.rank:
        rest = np.frombuffer(data, np.uint8)[_IN_HEAD:]
    else:
        rest = np.empty(length - _IN_HEAD, np.uint8)
    backend.run(call.part("broadcast", rest, root=root), rest, rest)
    return rest.tobytes()


def _pack_head(data: bytes) -> Array:
    packed = len(data).to_bytes(_LENGTH_FIELD, "little") + data[:_IN_HEAD].ljust(_IN_HEAD)
    return np.frombuffer(bytearray(packed), np.uint8)


def _unpack_head(packed: Array) -> _Head:
    data = packed.tobytes()
    length = int.from_bytes(data[:_LENGTH_FIELD], "little")
    return _Head(length, data[_LENGTH_FIELD : _LENGTH_FIELD + length])
