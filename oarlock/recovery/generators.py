"""Makes each rank's random numbers depend only on its first seed and on the step.

A lost rank takes its generators with it, and no other rank knows how many numbers it has drawn. So
each step begins by seeding them with `origin + step * _STRIDE`, where the *origin* comes from the
generator's state when `recover` was called. All ranks know each other's origins.
"""

import contextlib
import hashlib
import random
import sys
import threading
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from oarlock.recovery import packing
from oarlock.recovery.arrays import is_instance

_STRIDE = 0x9E3779B97F4A7C15F39CC0605CEDC835  # This is odd, so seeds never come round again.


def is_generator(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__ in ("random", "numpy.random")
    kinds = ("numpy.random", "Generator"), ("numpy.random", "RandomState"), ("torch", "Generator")
    return type(value) is random.Random or any(is_instance(value, *kind) for kind in kinds)


def _is_numpys(generator: Any) -> bool:
    return is_instance(generator, "numpy.random", "Generator")


def state_of(generator: Any) -> Any:
    if _is_numpys(generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if _is_numpys(generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


class _Stream:
    """A generator that can be seeded. A subclass may also know which seed it was given last."""

    bits = 64

    def __init__(self, generator: Any) -> None:
        self.generator = generator

    def last_seed(self) -> int | None:
        return None

    def seed(self, seed: int) -> None:
        if _is_numpys(self.generator):
            bits = self.generator.bit_generator
            bits.state = type(bits)(seed).state
        elif hasattr(self.generator, "manual_seed"):
            self.generator.manual_seed(seed)
        elif hasattr(self.generator, "getstate"):
            self.generator.seed(seed)
        else:
            self.generator.seed(seed % 2**32)


class _TorchStream(_Stream):
    def last_seed(self) -> int:
        return int(self.generator.initial_seed())

    def seed(self, seed: int) -> None:
        self.generator.manual_seed(seed)


class _OwnStream(_Stream):
    """The generator of `oarlock.train`, a PCG64. The seed is its increment, which draws keep."""

    bits = 127

    def last_seed(self) -> int:
        return int(self.generator().bit_generator.state["state"]["inc"]) >> 1

    def seed(self, seed: int) -> None:
        start = hashlib.blake2b(seed.to_bytes(16, "little"), digest_size=16).digest()
        self.generator().bit_generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": int.from_bytes(start, "little"), "inc": 2 * seed + 1},
            "has_uint32": 0,
            "uinteger": 0,
        }


def _find_global_streams() -> dict[str, _Stream]:
    streams: dict[str, _Stream] = {}
    if randomness := sys.modules.get("oarlock.graph.randomness"):
        streams["oarlock.train"] = _OwnStream(randomness.generator)
    if torch := sys.modules.get("torch"):
        streams["torch.cpu"] = _TorchStream(torch.default_generator)
        if torch.cuda.is_initialized():
            on_gpu = torch.cuda.default_generators[torch.cuda.current_device()]
            streams["torch.cuda"] = _TorchStream(on_gpu)
    # Only `numpy.random.seed` removes this. A script that has not called it may yet do so.
    numpys = sys.modules.get("numpy.random")
    if numpys and numpys.mtrand._rand._bit_generator._seed_seq is None:
        streams["numpy.random"] = _Stream(numpys)
    return streams


class Streams:
    """This process's global generators, and those among the `values` of the state."""

    def __init__(self, values: Mapping[str, Any], step: int) -> None:
        self._streams = _find_global_streams()
        self._globals = set(self._streams)
        for name, value in values.items():
            if is_generator(value):
                self._streams[name] = _Stream(value)
        self.own_origins = {name: _origin_of(each, step) for name, each in self._streams.items()}
        self._origins: dict[str, int] = {}
        self._loaders = 0  # So many passes of a DataLoader have begun in this step.
        self._seeds: dict[str, int] = {}  # These are the present step's.

    def follow(self, origins: Mapping[str, int], keywords: set[str], step: int) -> None:
        """From this step on, seed the global generators and these keywords from their origins."""
        names = (self._globals | keywords) & self._streams.keys() & origins.keys()
        self._origins = {name: origins[name] for name in names}
        self._loaders = 0
        for name in self._origins:
            self._seeds[name] = self._seed_for(name, step)
            self._streams[name].seed(self._seeds[name])

    def advance(self, step: int) -> None:
        for name in list(self._origins):
            stream = self._streams[name]
            seed = self._seed_for(name, step)
            # A checkpoint may have brought the new seed. Any other one is the script's own choice.
            if stream.last_seed() in (None, self._seeds[name], seed):
                stream.seed(seed)
                self._seeds[name] = seed
            else:
                del self._origins[name]
        self._loaders = 0

    @contextlib.contextmanager
    def data_loaders_aside(self) -> Iterator[None]:
        """Keep PyTorch's DataLoader from drawing from the step's numbers when a pass begins.

        After a recovery a pass begins in the middle of an epoch, which would change that step's
        dropout. So each pass draws its seeds from a generator that is seeded for it alone.
        """
        if "torch.cpu" not in self._origins:
            yield
            return
        torch = sys.modules["torch"]
        loader_class = torch.utils.data.DataLoader
        begin_pass = loader_class.__iter__
        thread = threading.get_ident()

        def begin_pass_aside(loader: Any) -> Any:
            if threading.get_ident() != thread or "torch.cpu" not in self._origins:
                return begin_pass(loader)
            self._loaders += 1
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed((torch.initial_seed() + self._loaders) % 2**64)
                return begin_pass(loader)

        loader_class.__iter__ = begin_pass_aside
        try:
            yield
        finally:
            loader_class.__iter__ = begin_pass

    def _seed_for(self, name: str, step: int) -> int:
        return (self._origins[name] + step * _STRIDE) % (1 << self._streams[name].bits)


def _origin_of(stream: _Stream, step: int) -> int:
    seed = stream.last_seed()
    if seed is None:
        text, _ = packing.digest(state_of(stream.generator), {})
        return int(text, 16)
    if step == 0:  # The first step must not draw the numbers again that have made the weights.
        return seed + _STRIDE
    return seed - step * _STRIDE  # So a job that starts from a checkpoint keeps its seeds.
