"""Stands in for __main__ in the processes that a spawned rank starts through multiprocessing.

Such a process looks classes up in __main__ by name, but it cannot import those of a notebook. So
the first time that a name is missing, this module unpickles the job's definitions into __main__.
Its own names start with an underscore, so that they hide none of the user's.
"""

import sys as _sys

_has_loaded = False


def __getattr__(name: str) -> object:
    global _has_loaded
    main = _sys.modules["__main__"]
    if not _has_loaded and not name.startswith("__"):
        from oarlock.launcher.spawn import descriptors, worker

        _has_loaded = True
        worker.load(main, descriptors.NO_ATTEMPT)
    if name not in vars(main):
        raise AttributeError(f"module '__main__' has no attribute {name!r}")
    return vars(main)[name]
