"""The parts that are saved whole at each commit, apart from any large arrays in them."""

import collections
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from oarlock.recovery import arrays, generators, packing
from oarlock.recovery.packing import Snapshot


class Digest(NamedTuple):
    """What ranks compare to learn whether a part is the same on all of them."""

    strict: str = ""  # If this differs, the part is sharded.
    loose: str = ""  # This may drift apart, as each rank's last loss does.
    has_arrays: bool = False


Digests = dict[str, Digest]  # These are by the parts' names.


class Part:
    """A part that is any picklable value. `named` has the objects that are loaded in place."""

    def __init__(self, value: Any, named: Mapping[str, Any]) -> None:
        self.value = value
        self._named = named
        self._snapshot = Snapshot(named)

    # These methods serve other ranks.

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

    def digest(self) -> Digest:
        text, has_arrays = packing.digest(self.contents(), self._named)
        if has_arrays:
            return Digest(strict=text, has_arrays=True)
        return Digest(loose=text)

    def survey(self) -> None:
        """List the value's parameters and layers anew, which is too slow for every step."""

    def is_sharded(self) -> bool:
        """Say whether each rank has only a share of the part, if that shows without saving it."""
        return False

    def enter_attempt(self) -> None:
        """Adapt to the rank's number and the job's size, which may have changed."""

    # These methods serve this rank's journal.

    def save(self, copies_all: bool) -> None:
        """Remember the part as it is. Unless `copies_all`, large arrays are only sampled."""
        self._snapshot.take(self.contents(), copies_all)

    def sampled_arrays(self) -> Sequence[Any]:
        """Return the arrays that `save` has not copied."""
        return self._snapshot.sampled_arrays

    def is_spoilt(self) -> bool:
        """Say whether something has changed since `save` that `restore` cannot undo."""
        return self._snapshot.is_spoilt()

    def restore(self) -> None:
        """Go back to the last `save`, as far as possible."""
        self.load(self._snapshot.restore())

    def clear_gradients(self) -> None:
        """Forget what a step that was cut short has left outside the contents."""

    def is_on_gpu(self) -> bool:
        return self._snapshot.has_gpu_arrays


def _is_only_attributes(value: Any) -> bool:
    kind: Any = type(value)
    is_pure_python = kind.__new__ is object.__new__
    return is_pure_python and hasattr(value, "__dict__") and not hasattr(value, "__slots__")


class NumpyArray(Part):
    """This does what `Part` would, in a tenth of the time."""

    def __init__(self, value: Any, named: Mapping[str, Any]) -> None:
        super().__init__(value, named)
        self._copy: Any = None
        self._view = arrays.sampled(value)
        self._sample = b""

    def save(self, copies_all: bool) -> None:
        if self._copy is not None:
            self._copy[...] = self.value
        elif copies_all or self.value.size <= packing.LARGE:
            self._copy = self.value.copy()
        else:
            self._sample = self._view.tobytes()

    def sampled_arrays(self) -> Sequence[Any]:
        if self._copy is None:
            return [self.value]
        return []

    def is_spoilt(self) -> bool:
        return self._copy is None and self._view.tobytes() != self._sample

    def restore(self) -> None:
        if self._copy is not None:
            arrays.assign(self.value, self._copy)


class Generator(Part):
    """A random generator that draws the same numbers on all ranks."""

    def contents(self) -> Any:
        return generators.state_of(self.value)

    def load(self, contents: Any) -> None:
        generators.set_state(self.value, contents)

    def digest(self) -> Digest:
        text, _ = packing.digest(self.contents(), self._named)
        return Digest(strict=text)


class Stateful(Part):
    """An object with a `state_dict`."""

    def contents(self) -> Any:
        return self.value.state_dict()

    def load(self, contents: Any) -> None:
        if hasattr(self.value, "load_state_dict"):
            self.value.load_state_dict(contents)
        else:
            self.value.set_state_dict(contents)

    def digest(self) -> Digest:
        text, has_arrays = packing.digest(self.contents(), self._named)
        return Digest(strict=text, has_arrays=has_arrays)

    def clear_gradients(self) -> None:
        # PyTorch's GradScaler remembers here that the broken step has unscaled its gradients.
        getattr(self.value, "_per_optimizer_states", {}).clear()
