"""The messages that start a standalone store, and those that open a rank's lifeline to it."""

from typing import NamedTuple

# On several hosts the keys already tell jobs apart, so all such jobs can have the same id.
SEVERAL_HOSTS_JOB_ID = "remote"

MAX_LIFELINE_MESSAGE = 4096  # bytes of an Admit, or of its answer


class ServeOneHost(NamedTuple):
    """Tell a new server process, on its standard input, to serve the ranks of this host."""

    size: int
    descriptor: int  # The process has inherited this Unix socket, which listens for lifelines.


class ServeSeveralHosts(NamedTuple):
    """Tell a new server process, on its standard input, to serve ranks over TCP."""

    size: int
    address: str  # With port 0, the process takes any free port.
    token: bytes


class Listening(NamedTuple):
    """The server process's answer, on its standard output."""

    address: str


class Admit(NamedTuple):
    """Open a lifeline on one host. The answer is Admitted, or the store's Refused."""

    rank: int
    size: int


class Admitted(NamedTuple):
    address: str  # of the store
    job_id: str


class HoldLifeline(NamedTuple):
    """Make this TCP connection to the store a rank's lifeline. It gets the store's usual Reply."""

    id: int
    rank: int
