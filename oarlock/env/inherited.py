"""Tell the user's own variables from those that an outer job set for one of its ranks."""

import os
import zlib
from collections.abc import Mapping

from oarlock.env.kinds import ACCELERATORS

# Checksums of the variables that oarlock set and an inner job could take for the user's.
PLANNED = "OARLOCK_PLANNED"
TOKEN_VARIABLE = "OARLOCK_TOKEN"
CONNECTED = "OARLOCK_CONNECTED"  # the pid that has called oarlock.init() for this rank

# These describe one rank of one job, so an inherited value is always wrong.
_PER_JOB = {
    CONNECTED,
    PLANNED,
    "JAX_LOCAL_DEVICE_IDS",
    "OARLOCK_BOOTSTRAP",
    "OARLOCK_LOCAL_SERVERS",
    "OARLOCK_PAYLOAD",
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
    """An entry of PLANNED. It covers the value, so one that the rank changed counts as its own."""
    return f"{zlib.crc32(os.fsencode(f'{name}={value}')):08x}"


def stale_names(environ: Mapping[str, str]) -> frozenset[str]:
    planned = environ.get(PLANNED, "").split(",")
    names = _PER_JOB | {name for name, value in environ.items() if mark(name, value) in planned}
    # Paddle's launcher gives its ranks some variables that it also reads as settings.
    if "PADDLE_TRAINER_ID" in environ:
        names |= (
            {"PADDLE_MASTER"} if PLANNED in environ else {"PADDLE_MASTER", "PADDLE_DISTRI_BACKEND"}
        )
    if "PADDLE_CURRENT_ENDPOINT" in environ and PLANNED not in environ:
        names |= {"PADDLE_MASTER", "PADDLE_NNODES", "PADDLE_LOG_DIR"}
    return frozenset(names & environ.keys())
