"""Stands in for __main__ in the processes that a rank starts through multiprocessing.

Its own names start with an underscore, so that they hide none of the user's.
"""

import sys as _sys


def __getattr__(name: str) -> object:
    main = _sys.modules["__main__"]
    if not name.startswith("__"):
        from oarlock.launcher.spawn import definitions

        definitions.load(name, main)
    if name not in vars(main):
        raise AttributeError(f"module '__main__' has no attribute {name!r}")
    return vars(main)[name]
