"""The messages between the agent and the process that hosts the PMIx library."""

from typing import NamedTuple

# The agent sends these.


class Begin(NamedTuple):
    library: str
    name: str  # The rest are the fields of a Layout.
    hosts: list[str]
    sizes: list[int]
    node: int
    folder: str


class Release(NamedTuple):
    """All hosts have reached a fence."""

    id: int
    data: bytes


# The host process sends these.


class Serving(NamedTuple):
    variables: dict[int, dict[str, str]]  # Each rank finds the server by these.


class CannotServe(NamedTuple):
    reason: str


class Started(NamedTuple):
    rank: int


class Finalized(NamedTuple):
    rank: int


class Aborted(NamedTuple):
    rank: int
    code: int


class Logged(NamedTuple):
    rank: int
    text: bytes


class Refused(NamedTuple):
    rank: int | None  # It is None if several ranks have asked together.
    what: str


class Fence(NamedTuple):
    """This host's part of `ranks` has reached a fence. If they are empty, all ranks take part."""

    id: int
    name: str
    ranks: list[int]
    data: bytes


ToHost = Begin | Release
FromHost = Serving | CannotServe | Started | Finalized | Aborted | Logged | Refused | Fence
