"""The generator behind every random op. It runs on the host, so all devices draw alike."""

import os
import threading

import numpy as np


class _Own(threading.local):
    generator: np.random.Generator | None = None  # of a thread that works for one place


own = _Own()
_shared: list[np.random.Generator] = []
_seeded = False


def generator() -> np.random.Generator:
    if not _shared:
        _shared.append(_seeded_with(None))
    return own.generator or _shared[0]


def seed(seed: int) -> None:
    global _seeded
    _shared[:], _seeded = [_seeded_with(seed)], True


def _seeded_with(seed: int | None) -> np.random.Generator:
    """Checkpoints hold its state, so it must stay the same kind if NumPy's default changes."""
    return np.random.Generator(np.random.PCG64(seed))


def _forget_unless_seeded() -> None:
    if not _seeded:
        _shared.clear()


os.register_at_fork(after_in_child=_forget_unless_seeded)
