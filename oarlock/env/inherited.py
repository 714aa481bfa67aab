"""Tells the user's own variables from those that an outer job set for one of its ranks.

A rank may launch a job of its own. That inner job inherits the rank's variables, and must neither
pass on those that describe the outer job nor read them as settings. Such variables are "stale".
"""

import os
import zlib
from collections.abc import Mapping

from oarlock.env.kinds import ACCELERATORS

# This variable holds a checksum for each variable that oarlock set, and that a user might also set.
PLANNED = "OARLOCK_PLANNED"
TOKEN_VARIABLE = "OARLOCK_TOKEN"
CONNECTED = "OARLOCK_CONNECTED"  # holds the pid that has called oarlock.init() for this rank

# These variables describe one rank of one job, so an inherited value is always wrong.
_ALWAYS_STALE = {
    CONNECTED,
    PLANNED,
    "JAX_LOCAL_DEVICE_IDS",
    "OARLOCK_BOOTSTRAP",
    "OARLOCK_BOUND_CPUS",
    "OARLOCK_DEFINITIONS",
    "OARLOCK_LOCAL_SERVERS",
    "OARLOCK_LOG_CALLS",
    "OARLOCK_RENDEZVOUS",
    "OARLOCK_SERVER",
    "PADDLE_BACKUP_ENV_PATH",
    "PADDLE_PORT",
    "PADDLE_PSERVERS_IP_PORT_LIST",
    "PADDLE_ROLE",
    "PADDLE_XCCL_BACKEND",
    "TORCHELASTIC_ERROR_FILE",
    "TORCHELASTIC_SIGNALS_TO_HANDLE",
    "TRAINING_ROLE",
    *(kind.selector for kind in ACCELERATORS),
}


def mark(name: str, value: str) -> str:
    """Return the entry of PLANNED for a variable.

    The checksum covers the value, so a variable that the rank has since changed counts as the
    user's own.
    """
    checksum = zlib.crc32(os.fsencode(f"{name}={value}"))
    return f"{checksum:08x}"


def stale_names(environ: Mapping[str, str]) -> frozenset[str]:
    """Return the names of the variables in `environ` that describe an outer job."""
    marks = environ.get(PLANNED, "").split(",")
    names = {name for name, value in environ.items() if mark(name, value) in marks}
    names |= _ALWAYS_STALE
    # Paddle's launcher gives its ranks some variables that it also reads as settings, and it
    # leaves no marks.
    if "PADDLE_TRAINER_ID" in environ:
        names.add("PADDLE_MASTER")
        if PLANNED not in environ:
            names.add("PADDLE_DISTRI_BACKEND")
    if "PADDLE_CURRENT_ENDPOINT" in environ and PLANNED not in environ:
        names |= {"PADDLE_MASTER", "PADDLE_NNODES", "PADDLE_LOG_DIR"}
    if "TRAINING_ROLE" in environ and PLANNED not in environ:
        names |= {"PADDLE_GLOO_HTTP_ENDPOINT", "PADDLE_GLOO_FS_PATH"}
    return frozenset(names & environ.keys())
