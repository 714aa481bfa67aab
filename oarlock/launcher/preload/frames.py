"""Finds out whose code did something: the user's, an installed library's or Python's own."""

import os
import sys
from types import FrameType

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


def is_user_file(path: str | None) -> bool:
    """Return whether a module's file is neither Python's own nor an installed library's."""
    if not path or not os.path.isabs(path) or path.startswith(_STANDARD_LIBRARY):
        return False
    return _LIBRARY_FOLDERS.isdisjoint(path.split(os.sep))


def responsible_frame(frame: FrameType | None) -> FrameType | None:
    """Return the nearest caller outside the standard library and this package.

    The search ends at the top level of a module that is being imported. So if a module of the
    standard library does something as it loads, no one is responsible, and the result is None.
    """
    while frame:
        module = str(frame.f_globals.get("__name__"))
        is_standard = module.partition(".")[0] in sys.stdlib_module_names
        if not is_standard and not module.startswith(__package__):
            return frame
        if frame.f_code.co_name == "<module>":
            return None
        frame = frame.f_back
    return None


def responsible_module(frame: FrameType | None) -> str:
    """Return the name of the responsible frame's module, or "" if there is no such frame."""
    responsible = responsible_frame(frame)
    if responsible is None:
        return ""
    return str(responsible.f_globals.get("__name__"))
