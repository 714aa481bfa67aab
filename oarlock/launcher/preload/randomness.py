"""Gives each forked rank random streams of its own.

A fork copies every generator, so all ranks would draw the same numbers. Each generator that was
seeded by chance is therefore seeded again in each rank. That is not enough if an import seeded a
global generator on purpose, or if a module of the user's kept what it drew, so both are reported.
Installed libraries draw numbers too, but for ids and temporary names, which ranks may share.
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

from oarlock.launcher.preload.frames import is_user_file
from oarlock.launcher.preload.patching import Patch, ReportProblem, replaced, spy_on


class Generator(NamedTuple):
    """A random generator of any library."""

    name: str
    get_state: Callable[[], object]  # its results can be compared with ==
    reseed: Callable[[], object]  # seeds it from the operating system


def _python_generator(module: Any) -> Generator:
    return Generator("random", module.getstate, module.seed)


def _numpy_generator(module: Any) -> Generator:
    def get_state() -> object:
        _, key, *position = module.get_state()
        return key.tobytes(), position

    return Generator("numpy.random", get_state, module.seed)


def _torch_generator(module: Any) -> Generator:
    generator = module.default_generator
    return Generator("torch", lambda: generator.get_state().tolist(), generator.seed)


def _paddle_generator(module: Any) -> Generator:
    generator = module.base.core.default_cpu_generator()

    def get_state() -> object:
        return generator.get_state().__getstate__()

    def reseed() -> None:
        generator.manual_seed(random.SystemRandom().getrandbits(53))

    return Generator("paddle", get_state, reseed)


class _Library(NamedTuple):
    """A module that has a global generator."""

    find_generator: Callable[[Any], Generator]  # is given the module
    seed_function: str  # the name of the module's function that seeds the generator


_LIBRARIES = {
    "random": _Library(_python_generator, "seed"),
    "numpy.random": _Library(_numpy_generator, "seed"),
    "torch": _Library(_torch_generator, "manual_seed"),
    "paddle": _Library(_paddle_generator, "seed"),
}


class RandomnessWatcher:
    """Collects the generators that the imports create, and reports what reseeding cannot mend."""

    def __init__(self, report: ReportProblem) -> None:
        self._report = report
        # A global generator's key is its module's name. Any other generator is its own key.
        self._generators: dict[object, Generator] = {}
        self._states_before_user_code: dict[object, object] = {}
        self._entropy_drawn: set[int] = set()
        self._in_user_module = False
        self._seed_spies = contextlib.ExitStack()

    def patches(self) -> list[Patch]:
        """Return the patches that must be in force during the imports."""
        return [
            Patch("os.urandom", partial(spy_on, os, "urandom", self._on_entropy)),
            # NumPy gets its entropy through this name.
            Patch("random._urandom", partial(spy_on, random, "_urandom", self._on_entropy)),
            Patch("random.Random.seed", partial(spy_on, random.Random, "seed", self._on_seed)),
            Patch("random.seed", self._watching_loaded_libraries),
            Patch("importlib._bootstrap._load_unlocked", self._watching_module_loads),
        ]

    def find_numpy_instances(self) -> None:
        """After the imports, collect each NumPy generator that was seeded by chance.

        NumPy creates them in C, so they are recognised by their seed: it is entropy that was drawn
        during the imports.
        """
        if not self._entropy_drawn or "numpy.random" not in sys.modules:
            return
        base = sys.modules["numpy.random"].BitGenerator
        for candidate in gc.get_objects():
            if not issubclass(type(candidate), base):
                continue
            entropy = getattr(candidate._seed_seq, "entropy", None)
            if isinstance(entropy, int) and entropy in self._entropy_drawn:
                reseed = partial(_reseed_bit_generator, candidate)
                # The imports are over, so nothing will ask for the state.
                self._generators[candidate] = Generator("NumPy", lambda: None, reseed)

    def reseed(self) -> None:
        """In a new rank, give every collected generator a seed of its own."""
        for generator in self._generators.values():
            generator.reseed()

    @contextlib.contextmanager
    def _watching_loaded_libraries(self) -> Iterator[None]:
        """Watch the libraries that are loaded. At the end, stop watching later ones too."""
        with self._seed_spies:
            for name in _LIBRARIES.keys() & sys.modules.keys():
                self._watch_library(name)
            yield

    def _watching_module_loads(self) -> contextlib.AbstractContextManager[None]:
        # No public hook tells when a module starts and stops running.
        machinery: Any = sys.modules["_frozen_importlib"]
        load = machinery._load_unlocked

        def watched_load(spec: ModuleSpec) -> Any:
            importer_is_users = self._in_user_module
            self._set_in_user_module(is_user_file(spec.origin))
            try:
                module = load(spec)
                if spec.name in _LIBRARIES:
                    self._watch_new_library(spec.name)
                return module
            finally:
                self._set_in_user_module(importer_is_users)

        return replaced(machinery, "_load_unlocked", watched_load)

    def _set_in_user_module(self, in_user_module: bool) -> None:
        """Note whose module runs next, and report a generator that the user's code has advanced."""
        was_in_user_module = self._in_user_module
        self._in_user_module = in_user_module
        if in_user_module and not was_in_user_module:
            self._states_before_user_code = {
                key: generator.get_state() for key, generator in self._generators.items()
            }
        elif was_in_user_module and not in_user_module:
            for key, state in self._states_before_user_code.items():
                generator = self._generators.get(key)
                if generator and generator.get_state() != state:
                    self._report(f"drew from {generator.name}'s random numbers")

    def _watch_library(self, name: str) -> None:
        """Collect a loaded library's global generator, and report any import that seeds it."""

        def on_seed(frame: FrameType, *_: object, **__: object) -> None:
            self._report(f"seeded {name}'s random numbers", frame)

        library = _LIBRARIES[name]
        module = sys.modules[name]
        self._generators[name] = library.find_generator(module)
        self._seed_spies.enter_context(spy_on(module, library.seed_function, on_seed))

    def _watch_new_library(self, name: str) -> None:
        try:
            self._watch_library(name)
        except Exception as error:  # If it were raised, the importing module might swallow it.
            self._report(f"loaded {name}, whose random numbers cannot be watched ({error})")

    def _on_entropy(self, frame: FrameType, drawn: bytes, size: int) -> None:
        if self._in_user_module:
            self._report("drew random bytes, which all ranks would share", frame)
        self._entropy_drawn.add(int.from_bytes(drawn, "big"))

    def _on_seed(
        self, frame: FrameType, _: None, instance: random.Random, a: object = None, version: int = 2
    ) -> None:
        """Handle a call of `random.Random.seed`, whose parameters are `a` and `version`."""
        if a is None:
            generator = Generator("random.Random", instance.getstate, instance.seed)
            self._generators[instance] = generator
            self._states_before_user_code[instance] = instance.getstate()
        else:  # With a fixed seed, a fresh rank would have this same stream.
            self._generators.pop(instance, None)


def _reseed_bit_generator(bit_generator: Any) -> None:
    fresh = type(bit_generator)()
    bit_generator.state = fresh.state
