"""Python objects, pickled and sent as arrays of bytes."""

import pickle
from typing import Any

import numpy as np

from oarlock.kernels.arrays.host import Array
from oarlock.kernels.backends.base import Backend
from oarlock.kernels.calls import Call

_LENGTH = 8
_HEAD = 512 - _LENGTH  # bytes that travel with their length, and so need no second step
_PAD_UP_TO = 64 << 10


def dumps(value: Any) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception:
        import cloudpickle  # slower, but it takes lambdas and a notebook's classes

    try:
        return bytes(cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    except Exception as error:
        raise TypeError(f"cannot pickle this {type(value).__name__}: {error}") from error


def broadcast(backend: Backend, call: Call, value: Any, data: bytes) -> Any:
    """On the root, `data` is `value`, pickled."""
    head = _head_of(data)
    backend.run(call.part("broadcast", head, root=call.root), head, head)
    length, start = _read_head(head)
    rest = _broadcast_rest(backend, call, call.root, data, length)
    return value if call.root == backend.team.rank else pickle.loads(start + rest)


def all_gather(backend: Backend, call: Call, data: bytes) -> list[Any]:
    """`data` is this rank's object, pickled."""
    heads = [_read_head(head) for head in _gather(backend, call, _head_of(data))]
    longest = max(length for length, _ in heads)
    if longest <= _HEAD:
        rests = [b""] * len(heads)
    elif longest <= _PAD_UP_TO:  # pickle ignores the padding
        padded = np.frombuffer(data.ljust(longest), np.uint8)[_HEAD:]
        rests = [rest.tobytes() for rest in _gather(backend, call, padded)]
    else:
        rests = [
            _broadcast_rest(backend, call, rank, data, length)
            for rank, (length, _) in enumerate(heads)
        ]
    return [pickle.loads(start + rest) for (_, start), rest in zip(heads, rests, strict=True)]


def _gather(backend: Backend, call: Call, mine: Array) -> Array:
    everyones = np.empty((backend.team.size, mine.size), np.uint8)
    backend.run(call.part("all_gather", mine), mine, everyones)
    return everyones


def _broadcast_rest(backend: Backend, call: Call, root: int, data: bytes, length: int) -> bytes:
    if length <= _HEAD:
        return b""
    giving = root == backend.team.rank
    rest = np.frombuffer(data, np.uint8)[_HEAD:] if giving else np.empty(length - _HEAD, np.uint8)
    backend.run(call.part("broadcast", rest, root=root), rest, rest)
    return data[_HEAD:] if giving else rest.tobytes()


def _head_of(data: bytes) -> Array:
    head = len(data).to_bytes(_LENGTH, "little") + data[:_HEAD].ljust(_HEAD)
    return np.frombuffer(bytearray(head), np.uint8)


def _read_head(head: Array) -> tuple[int, bytes]:
    data = head.tobytes()
    length = int.from_bytes(data[:_LENGTH], "little")
    return length, data[_LENGTH : _LENGTH + length]
