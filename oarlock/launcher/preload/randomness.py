"""Gives each forked rank random streams of its own.

Every generator that was seeded by chance is seeded again in each rank. That is not enough if an
import seeded a global generator on purpose, or if the user's own module kept what it drew.
Installed libraries draw too, but for ids and temporary names, which ranks may share.
"""

import contextlib
import gc
import os
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.machinery import ModuleSpec
from types import FrameType
from typing import Any, NamedTuple

from oarlock.launcher.preload.reads import Objector, is_users, spied


class Generator(NamedTuple):
    name: str
    state: Callable[[], object]
    reseed: Callable[[], object]


def _numpy(module: Any) -> Generator:
    def state() -> object:
        _, key, *position = module.get_state()
        return key.tobytes(), position

    return Generator("numpy.random", state, module.seed)


def _reseed_bits(bits: Any) -> None:
    bits.state = type(bits)().state


def _torch(module: Any) -> Generator:
    generator = module.default_generator
    return Generator("torch", lambda: generator.get_state().tolist(), generator.seed)


def _paddle(module: Any) -> Generator:
    generator = module.base.core.default_cpu_generator()
    return Generator(
        "paddle",
        lambda: generator.get_state().__getstate__(),
        lambda: generator.manual_seed(random.SystemRandom().getrandbits(53)),
    )


def _python(module: Any) -> Generator:
    return Generator("random", module.getstate, module.seed)


# Modules with a global generator, and their function that seeds it.
_GLOBAL = {
    "numpy.random": (_numpy, "seed"),
    "torch": (_torch, "manual_seed"),
    "paddle": (_paddle, "seed"),
    "random": (_python, "seed"),
}


class Randomness:
    def __init__(self, objector: Objector) -> None:
        self._objector = objector
        self._generators: dict[object, Generator] = {}
        self._states: dict[object, object] = {}  # as they were when the user's code took over
        self._entropy: set[int] = set()
        self._in_users_module = False
        self._spies = contextlib.ExitStack()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # No public hook tells when a module starts and ends running.
        machinery: Any = sys.modules["_frozen_importlib"]
        load = machinery._load_unlocked

        def watched_load(spec: ModuleSpec) -> Any:
            outer = self._switch(is_users(spec.origin))
            try:
                module = load(spec)
                self._adopt(spec.name)
                return module
            finally:
                self._switch(outer)

        with self._spies:
            for name in _GLOBAL.keys() & sys.modules.keys():
                self._adopt(name)
            self._spies.enter_context(spied(os, "urandom", self._on_entropy))
            self._spies.enter_context(spied(random, "_urandom", self._on_entropy))  # NumPy's source
            self._spies.enter_context(spied(random.Random, "seed", self._on_instance_seeded))
            self._spies.callback(setattr, machinery, "_load_unlocked", load)
            machinery._load_unlocked = watched_load
            yield
        self._adopt_numpys_instances()

    def reseed(self) -> None:
        for generator in self._generators.values():
            generator.reseed()

    def _switch(self, to_users: bool) -> bool:
        was_users, self._in_users_module = self._in_users_module, to_users
        if to_users and not was_users:
            self._states = {key: generator.state() for key, generator in self._generators.items()}
        elif was_users and not to_users:
            for key, state in self._states.items():
                if key in self._generators and self._generators[key].state() != state:
                    self._objector(f"drew from {self._generators[key].name}'s random numbers")
        return was_users

    def _adopt(self, name: str) -> None:
        def on_seeded(frame: FrameType, *_: object, **__: object) -> None:
            self._objector(f"seeded {name}'s random numbers", frame)

        if name in _GLOBAL:
            describe, seeder = _GLOBAL[name]
            self._generators[name] = describe(sys.modules[name])
            self._spies.enter_context(spied(sys.modules[name], seeder, on_seeded))

    def _adopt_numpys_instances(self) -> None:
        if not self._entropy or "numpy.random" not in sys.modules:
            return
        base = sys.modules["numpy.random"].BitGenerator
        for bits in gc.get_objects():
            if issubclass(type(bits), base):
                entropy = getattr(bits._seed_seq, "entropy", None)
                if isinstance(entropy, int) and entropy in self._entropy:
                    self._generators[bits] = Generator("NumPy", object, partial(_reseed_bits, bits))

    def _on_entropy(self, frame: FrameType, drawn: bytes, size: int) -> None:
        if self._in_users_module:
            self._objector("drew random bytes, which all ranks would share", frame)
        self._entropy.add(int.from_bytes(drawn, "big"))

    def _on_instance_seeded(
        self, frame: FrameType, _: None, instance: random.Random, a: object = None, version: int = 2
    ) -> None:
        if a is None:
            self._generators[instance] = Generator(
                "random.Random", instance.getstate, instance.seed
            )
            self._states[instance] = instance.getstate()
        else:  # a fresh rank would have this stream too
            self._generators.pop(instance, None)
