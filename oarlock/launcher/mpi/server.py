"""What the servers of both protocols are given, and what they tell of the ranks."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from oarlock.launcher.mpi.fences import OnPassed


class Layout(NamedTuple):
    """The ranks of `MPI_COMM_WORLD`, as one host sees them. Parameter servers have no part."""

    name: str  # All hosts have the same one, and no other job or attempt has it.
    hosts: Sequence[str]
    sizes: Sequence[int]  # Each host has so many ranks, numbered on from the host before it.
    node: int  # This is the index of this host.
    folder: str  # The library's files go here, where they are removed with the attempt.

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def own_ranks(self) -> range:
        first = sum(self.sizes[: self.node])
        return range(first, first + self.sizes[self.node])


class Observer(Protocol):
    def fence(self, name: str, ranks: Sequence[int], data: bytes, then: OnPassed) -> None: ...

    def on_started(self, rank: int) -> None: ...

    def on_finalized(self, rank: int) -> None: ...

    def on_aborted(self, rank: int, code: int, must_kill: bool) -> None:
        """`must_kill` says that the library leaves it to the launcher to end the rank."""

    def on_logged(self, rank: int, text: bytes) -> None:
        """Open MPI leaves it to the launcher to print a rank's errors."""

    def on_refused(self, rank: int | None, what: str) -> None:
        """A rank has asked for something that is not served, and gets an error."""
