"""Tells whether the agent of a record without an end is still alive, wherever it runs.

On its own host, its process answers that question. Another host that shares the folder can only
look at the heartbeat: the agent touches its events file every few seconds.
"""

import contextlib
import os
import socket
import time
from collections.abc import Mapping
from typing import Any

from oarlock import linux

HEARTBEAT_INTERVAL = 10.0
LOST_AFTER = 60.0  # A job on another host is lost after so many seconds without a heartbeat.


def describe_this_agent(control_socket: str) -> dict[str, Any]:
    """Return what `is_alive` needs to know about the calling process."""
    return {
        **linux.this_machine()._asdict(),
        "pid": os.getpid(),
        "started": linux.start_of(os.getpid()),
        "socket": control_socket,
    }


def is_alive(agent: Mapping[str, Any], events_path: str) -> bool:
    here = linux.this_machine()
    if agent["boot"] == here.boot and here.boot:
        if agent["pid_namespace"] == here.pid_namespace and agent["started"] is not None:
            # A later process may have the same pid, but it cannot have the same start.
            return bool(linux.start_of(agent["pid"]) == agent["started"])
        if _has_no_listener(agent["socket"]):  # The agent ran in another container.
            return False
    elif agent["machine"] == here.machine and here.boot:
        return False  # This machine has restarted since.
    return _seconds_since_heartbeat(events_path) < LOST_AFTER


def _has_no_listener(path: str) -> bool:
    """Say whether the socket's file is there, and the process that listened on it is not."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(path)
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
    return False


def _seconds_since_heartbeat(events_path: str) -> float:
    # A file server stamps files by its own clock, which may differ from this host's. Touching the
    # folder above the records is a way to read that clock.
    now = time.time()
    with contextlib.suppress(OSError):
        folder = os.path.dirname(os.path.dirname(events_path))
        os.utime(folder)
        now = os.stat(folder).st_mtime
    try:
        with open(events_path, "rb") as file:  # NFS answers a mere stat from its cache.
            return now - os.fstat(file.fileno()).st_mtime
    except OSError:
        return float("inf")
