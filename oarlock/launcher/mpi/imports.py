"""Holds each Python that imports mpi4py until it is known that all ranks do.

Once a rank has been given the size of its world, its MPI_Init waits for all the others for ever. So
the ranks first meet here, from where one can still go on alone. `absences.py` decides on that.
"""

from collections.abc import Callable

from oarlock.launcher.mpi.fences import Fences

Release = Callable[[bool], None]  # This is told whether the rank gets a world.


class ImportBarrier:
    """`size` counts this host's ranks."""

    def __init__(self, fences: Fences, size: int) -> None:
        self.lone_rank: int | None = None
        self._fences = fences
        self._size = size
        self._arrived: set[int] = set()
        self._held: list[tuple[int, Release]] = []
        self._has_passed = False

    def arrive(self, rank: int, release: Release) -> None:
        self._held.append((rank, release))
        if rank not in self._arrived:
            self._arrived.add(rank)
            if len(self._arrived) == self._size:
                self._fences.enter("import", (), b"", self._on_passed)
        self._release()

    def leave_alone(self, rank: int) -> None:
        """Let this rank go on without a world. Any other is held until the job ends."""
        if not self._has_passed:
            self.lone_rank = rank
            self._release()

    def _on_passed(self, _: bytes) -> None:
        if self.lone_rank is None:
            self._has_passed = True
            self._release()

    def _release(self) -> None:
        held, self._held = self._held, []
        for rank, release in held:
            if self._has_passed or rank == self.lone_rank:
                release(self._has_passed)
            else:
                self._held.append((rank, release))
