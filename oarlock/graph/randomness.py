"""The generator behind every random op. It runs on the host, so all devices get the same draws."""

import os
import threading
from typing import Any

import numpy as np


class _ThreadState(threading.local):
    """Holds a thread's own generator, if `seed_thread` has given it one."""

    generator: np.random.Generator | None = None


_thread = _ThreadState()
_shared: np.random.Generator | None = None
_is_seeded = False


def generator() -> np.random.Generator:
    """Return the calling thread's own generator if it has one, and otherwise the process's."""
    global _shared
    if _shared is None:
        _shared = _new_generator(None)
    return _thread.generator or _shared


def seed(seed: int) -> None:
    """Seed the process's generator, so that the random ops that follow can be repeated."""
    global _shared, _is_seeded
    _shared = _new_generator(seed)
    _is_seeded = True


def seed_thread(seed: int) -> None:
    """Give the calling thread its own generator.

    Threads that shared one generator would draw in no fixed order, and a run could not be repeated.
    """
    _thread.generator = _new_generator(seed)


def truncate(draws: Any, mean: float, std: float, a: float, b: float) -> None:
    """Turn draws from a normal distribution into draws from its part from `a` to `b`, in place.

    A draw that is outside has a uniformly random position within the two tails, and moves to the
    same position within the range. That needs no new draws, which a sparse table's rows could
    not repeat.
    """
    is_outside = (draws < a) | (draws > b)
    if not is_outside.any():
        return
    import statistics

    normal = statistics.NormalDist(mean, std)
    below = normal.cdf(a)
    inside = normal.cdf(b) - below
    shares = np.array([normal.cdf(each) for each in draws[is_outside].tolist()])
    shares[draws[is_outside] > b] -= inside
    shares = np.clip(below + inside * shares / max(1 - inside, 1e-16), 1e-300, 1 - 1e-16)
    draws[is_outside] = np.clip([normal.inv_cdf(each) for each in shares.tolist()], a, b)


def _new_generator(seed: int | None) -> np.random.Generator:
    # Checkpoints hold the state, so the kind must stay PCG64 even if NumPy's default changes.
    return np.random.Generator(np.random.PCG64(seed))


def _forget_unless_seeded() -> None:
    """Keep forked processes from all drawing the same numbers, unless a seed asks for that."""
    global _shared
    if not _is_seeded:
        _shared = None


os.register_at_fork(after_in_child=_forget_unless_seeded)
