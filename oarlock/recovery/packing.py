"""Splits a value into its arrays and a pickle of all the rest, so that no array is duplicated."""

import functools
import hashlib
import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from oarlock import interrupts
from oarlock.recovery import arrays

# Values of these types cannot change, and hold no other values.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})

LARGE = 16384  # An array with more elements than this is copied only if that has proved necessary.


class Sharded(Exception):
    """A value holds an array of which this rank has only a share."""


class Packed(NamedTuple):
    skeleton: bytes  # This is a pickle, with a number in the place of each array.
    arrays: list[Any]


def _reference(key: int | str) -> Any:
    """Stands in a skeleton for an array, or for the model or optimizer that has this name."""
    raise NotImplementedError("only `unpack` can load a skeleton")


class _Splitting:
    """What a pickler needs to leave out arrays, and objects that are in the state by themselves."""

    arrays: list[Any]
    named: Mapping[str, Any]

    def reducer_override(self, value: Any) -> Any:
        if value is _reference:
            return NotImplemented
        if arrays.is_array(value):
            self.arrays.append(value)
            return _reference, (len(self.arrays) - 1,)
        for name, each in self.named.items():
            if each is value:
                return _reference, (name,)
        if hasattr(type(value), "state_dict"):
            raise TypeError(f"it holds a {type(value).__name__}, which needs a keyword of its own")
        further = getattr(super(), "reducer_override", None)
        return further(value) if further else NotImplemented


class _Pickler(_Splitting, pickle.Pickler):
    pass


@functools.cache
def _cloud_pickler() -> Any:
    """This one is slower, but it takes lambdas and a notebook's classes."""
    import cloudpickle

    return type("CloudPickler", (_Splitting, cloudpickle.Pickler), {})


def pack(value: Any, named: Mapping[str, Any]) -> Packed:
    """Split a value. It may refer to the objects in `named`, which are then left out."""
    if type(value) not in (dict, list) and arrays.is_array(value):
        return Packed(b"", [value])
    try:
        return _pack_with(_Pickler, value, named)
    except (pickle.PicklingError, AttributeError) as error:
        if interrupts.is_interrupt(error):
            raise
    return _pack_with(_cloud_pickler(), value, named)


def _pack_with(kind: Any, value: Any, named: Mapping[str, Any]) -> Packed:
    file = io.BytesIO()
    pickler = kind(file, pickle.HIGHEST_PROTOCOL)
    pickler.arrays = []
    pickler.named = named
    pickler.dump(value)
    return Packed(file.getvalue(), pickler.arrays)


def unpack(packed: Packed, named: Mapping[str, Any]) -> Any:
    """Return a new value that holds the very arrays of `packed`."""
    if not packed.skeleton:
        return packed.arrays[0]

    def look_up(key: int | str) -> Any:
        if isinstance(key, str):
            return named[key]
        return packed.arrays[key]

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == (__name__, _reference.__name__):
                return look_up
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(packed.skeleton)).load()


def digest(value: Any, named: Mapping[str, Any]) -> tuple[str, bool]:
    """Return a text that is the same for equal values on all ranks, which a pickle need not be.

    Also say whether the value holds any array.
    """
    has_arrays = False

    def describe(each: Any) -> Any:
        nonlocal has_arrays
        if type(each) in ATOMS:
            return each
        if isinstance(each, list | tuple):
            return [describe(item) for item in each]
        if isinstance(each, dict):
            return sorted(repr(describe(item)) for item in each.items())
        if isinstance(each, set | frozenset):
            return sorted(repr(describe(item)) for item in each)
        skeleton, found = pack(each, named)
        has_arrays = has_arrays or bool(found)
        return skeleton, [(tuple(x.shape), arrays.checksum(x)) for x in found]

    text = hashlib.blake2b(repr(describe(value)).encode(), digest_size=8).hexdigest()
    return text, has_arrays


class Snapshot:
    """Keeps a value as it was. Large arrays on the host may be only sampled, instead of copied."""

    def __init__(self, named: Mapping[str, Any]) -> None:
        self.packed = Packed(b"", [])
        self.has_gpu_arrays = False
        self.sampled_arrays: list[Any] = []
        self._named = named
        self._copies: Sequence[Any] = ()  # An array that is only sampled has None.
        self._probe = arrays.Probe()
        self._samples: list[bytes] = []

    def take(self, value: Any, copies_all: bool) -> None:
        self.packed = pack(value, self._named)
        spares = iter(self._copies)
        copies: list[Any] = []
        self.sampled_arrays = []
        self.has_gpu_arrays = False
        for x in self.packed.arrays:
            if arrays.is_sharded(x):
                raise Sharded
            spare = next(spares, None)
            if arrays.on_gpu(x):
                self.has_gpu_arrays = True
            elif arrays.count(x) > LARGE and not copies_all:
                self.sampled_arrays.append(x)
                copies.append(None)
                continue
            copies.append(arrays.copy(x, spare))
        self._copies = copies
        self._samples = self._sample()

    def is_spoilt(self) -> bool:
        """Say whether an array has changed of which there is no copy."""
        return self._sample() != self._samples

    def restore(self) -> Any:
        """Write the copies back into their arrays, and return a value that holds those."""
        for x, copy in zip(self.packed.arrays, self._copies, strict=True):
            if copy is not None:
                arrays.assign(x, copy)
            arrays.clear_gradient(x)
        return unpack(self.packed, self._named)

    def _sample(self) -> list[bytes]:
        # DataParallel moves oarlock's tensors into other arrays.
        bare = [getattr(x, "array", x) for x in self.sampled_arrays]
        return self._probe.read(bare, list(map(id, bare)))
