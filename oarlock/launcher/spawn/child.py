"""Becomes __main__ in the processes that a spawned rank starts through multiprocessing.

They cannot import a notebook's classes, so those are unpacked when one is first asked for.
"""

import sys as _sys

_tried: list[bool] = []


def __getattr__(name: str) -> object:
    main = _sys.modules["__main__"]
    if not _tried and not name.startswith("__"):
        from oarlock.launcher.spawn import worker

        _tried.append(True)
        worker.load(main)
    if name not in vars(main):
        raise AttributeError(f"module '__main__' has no attribute {name!r}")
    return vars(main)[name]
