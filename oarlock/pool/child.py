"""Stands in for __main__ in the processes that a pool's rank starts through multiprocessing.

Its own names start with an underscore, so that they hide none of the user's.
"""

import sys as _sys


def __getattr__(name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(f"module '__main__' has no attribute {name!r}")
    from oarlock.pool import definitions

    definition = definitions.fetch(name)
    setattr(_sys.modules["__main__"], name, definition)
    return definition
