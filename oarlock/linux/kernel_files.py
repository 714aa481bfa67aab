"""Reads the files of /proc and /sys, which may be absent or may vanish at any moment."""

import contextlib
import os


def read_text(path: str) -> str:
    """Return the text of a kernel's file, or '' if it is absent or its process has just gone."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.read())
    return ""
