"""Saves, restores and loads one keyword's value, a *part* of the state. See also `models.py`."""

import collections
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from oarlock.env.parallel import ParallelEnv
from oarlock.recovery import arrays, generators, packing
from oarlock.recovery.packing import Snapshot


class Part:
    """A part that is any picklable value. `named` has the objects that are loaded in place."""

    def __init__(self, value: Any, named: Mapping[str, Any]) -> None:
        self.value = value
        self._named = named
        self._snapshot = Snapshot(named)

    def contents(self) -> Any:
        """Return all that another rank needs. Arrays in the result are not copies."""
        return self.value

    def load(self, contents: Any) -> None:
        """Take on what `contents` has returned, here or on another rank."""
        # The script may reach the value by a variable of its own, so it is changed in place.
        old = self.value
        if old is contents:
            return
        if type(old) is not type(contents):
            self.value = contents
        elif isinstance(old, list | bytearray | collections.deque):
            old.clear()
            old.extend(contents)
        elif isinstance(old, dict | set):
            old.clear()
            old.update(contents)
        elif isinstance(old, SimpleNamespace) or _is_only_attributes(old):
            vars(old).clear()
            vars(old).update(vars(contents))
        else:
            self.value = contents

    def save(self, copies_all: bool) -> None:
        """Remember the part as it is. Unless `copies_all`, large arrays are only sampled."""
        self._snapshot.take(self.contents(), copies_all)

    def is_spoilt(self) -> bool:
        """Say whether something has changed since `save` that `restore` cannot undo."""
        return self._snapshot.is_spoilt()

    def restore(self) -> None:
        """Go back to the last `save`, as far as possible, and clear any gradients."""
        self.load(self._snapshot.restore())

    def is_on_gpu(self) -> bool:
        return self._snapshot.has_gpu_arrays

    def digests(self) -> tuple[str, str]:
        """Return digests of what must be the same on all ranks, and of what may drift apart."""
        contents = self.contents()
        digest = packing.digest(contents, self._named)
        if packing.pack(contents, self._named).arrays:
            return digest, ""
        return "", digest

    def is_sharded(self) -> bool:
        """Say whether the part's type shows that each rank has only a share of it."""
        return is_sharded_tensor(self.value)


def _is_only_attributes(value: Any) -> bool:
    kind: Any = type(value)
    is_pure_python = kind.__new__ is object.__new__
    return is_pure_python and hasattr(value, "__dict__") and not hasattr(value, "__slots__")


def is_sharded_tensor(x: Any) -> bool:
    return (
        arrays.is_instance(x, "torch.distributed.tensor", "DTensor")
        or arrays.is_instance(x, "torch.distributed._shard.sharded_tensor", "ShardedTensor")
        or arrays.is_instance(x, "torch.distributed.fsdp", "FlatParameter")
        or getattr(x, "_fsdp_flattened", False) is True
        or (hasattr(type(x), "is_dist") and x.is_dist())
    )


class NumpyArray(Part):
    """This does what `Part` would, in a tenth of the time."""

    def __init__(self, value: Any, named: Mapping[str, Any]) -> None:
        super().__init__(value, named)
        self._copy: Any = None
        self._sampled = arrays.sampled(value)

    def save(self, copies_all: bool) -> None:
        if self._copy is not None:
            self._copy[...] = self.value
        elif copies_all or self.value.size <= packing.LARGE:
            self._copy = self.value.copy()
        else:
            self._sample = self._sampled.tobytes()

    def is_spoilt(self) -> bool:
        return self._copy is None and self._sampled.tobytes() != self._sample

    def restore(self) -> None:
        if self._copy is not None:
            arrays.assign(self.value, self._copy)

    def is_on_gpu(self) -> bool:
        return False


class Generator(Part):
    """A random generator that draws the same numbers on all ranks."""

    def contents(self) -> Any:
        return generators.state_of(self.value)

    def load(self, contents: Any) -> None:
        generators.set_state(self.value, contents)

    def digests(self) -> tuple[str, str]:
        return packing.digest(self.contents(), self._named), ""


class Stateful(Part):
    """An object with a `state_dict`."""

    def contents(self) -> Any:
        return self.value.state_dict()

    def load(self, contents: Any) -> None:
        if hasattr(self.value, "load_state_dict"):
            self.value.load_state_dict(contents)
        else:
            self.value.set_state_dict(contents)
        # PyTorch's GradScaler remembers here that the broken step has unscaled its gradients.
        getattr(self.value, "_per_optimizer_states", {}).clear()

    def digests(self) -> tuple[str, str]:
        return packing.digest(self.contents(), self._named), ""

    def is_sharded(self) -> bool:
        if arrays.is_instance(self.value, "paddle.nn", "Layer"):
            return any(map(is_sharded_tensor, self.value.parameters()))
        return arrays.is_instance(self.value, "torch.distributed.optim", "ZeroRedundancyOptimizer")


class Sampler(Stateful):
    """oarlock's sampler. Its position counts the samples of all ranks, so it suits any rank."""

    def __init__(self, value: Any, named: Mapping[str, Any]) -> None:
        super().__init__(value, named)
        place = ParallelEnv()
        self._follows_job = (value.rank, value.nranks) == (place.rank, place.world_size)

    def save(self, copies_all: bool) -> None:
        self._position = self.value.state_dict()

    def is_spoilt(self) -> bool:
        return False

    def restore(self) -> None:
        self.load(self._position)

    def load(self, contents: Any) -> None:
        super().load(contents)
        if self._follows_job:  # The job may have another size now.
            place = ParallelEnv()
            self.value.rank = place.rank
            self.value.nranks = place.world_size
