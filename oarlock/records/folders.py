"""Where records lie, and what their folders are called.

A folder's name is the time of the job's start and a random key, such as
`20261227T141558.123456-5f3a9c01`. A job's id is not part of it, because an id may be used again and
may hold any character. Where each of a job's eight hosts keeps a record, the names end in `-of8`.
"""

import os
import re
import time
from collections.abc import Mapping

from oarlock import paths
from oarlock.errors import MachineError

VARIABLE = "OARLOCK_STATE_DIR"

_NAME = r"\d{8}T\d{6}\.\d{6}-[0-9a-f]{8}(-of[1-9]\d*)?"


def root(environ: Mapping[str, str] = os.environ) -> str:
    """Return the folder that holds all records. It may not exist yet."""
    if environ.get(VARIABLE):
        folder = paths.user_folder(environ, VARIABLE, "")
    else:
        folder = paths.user_folder(environ, "XDG_STATE_HOME", "~/.local/state")
        if folder and not os.path.isabs(folder):  # The XDG specification has such a path ignored.
            folder = paths.user_folder(environ, "", "~/.local/state")
        if folder:
            folder = os.path.join(folder, "oarlock")
    if folder is None:
        raise MachineError("there is no home folder", f"set {VARIABLE} to a folder for records")
    return os.path.join(paths.working_folder() or "/", folder, "jobs")


def new_name(hosts: int) -> str:
    """Name a record, of which each of so many hosts keeps one for the same job."""
    seconds, microseconds = divmod(time.time_ns() // 1000, 10**6)
    stamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime(seconds))
    name = f"{stamp}.{microseconds:06}-{os.urandom(4).hex()}"
    if hosts > 1:
        name += f"-of{hosts}"
    return name


def create(path: str) -> None:
    """Make a record's folder and those above it, all for this user alone."""
    missing = [path]
    while not os.path.exists(parent := os.path.dirname(missing[-1])):
        missing.append(parent)
    for folder in reversed(missing):
        os.makedirs(folder, 0o700, exist_ok=True)


def list_all(root: str) -> list[str]:
    """Return the path of every record, the oldest first. Other files are never taken for one."""
    try:
        names = os.listdir(root)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [f"{root}/{name}" for name in sorted(filter(re.compile(_NAME).fullmatch, names))]


def key_of(path: str) -> str:
    """Return the random part of a record's name, by which the user can ask for it."""
    return os.path.basename(path).split("-")[1]


def hosts_of(path: str) -> int:
    """Return how many hosts may each have a record of this record's job."""
    suffix = path.rpartition("-")[2]
    if suffix.startswith("of"):
        return int(suffix.removeprefix("of"))
    return 1
