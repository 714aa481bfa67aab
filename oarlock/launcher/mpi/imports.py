"""Holds each Python that imports mpi4py until it is known that all ranks do.

Once a rank has been given the size of its world, its MPI_Init waits for all the others for ever. So
the ranks first meet here, from where they can still go on alone. The leader decides between the
two, and every host follows the first word that it gets.
"""

from collections.abc import Callable

from oarlock.launcher.mpi.fences import Fences

Release = Callable[[bool], None]  # This is told whether the rank gets a world.


class ImportBarrier:
    """`size` counts this host's ranks."""

    def __init__(self, fences: Fences, size: int) -> None:
        self._fences = fences
        self._size = size
        self._arrived: set[int] = set()
        self._held: list[Release] = []
        self.has_world: bool | None = None

    def arrive(self, rank: int, release: Release) -> None:
        if self.has_world is not None:
            release(self.has_world)
            return
        self._held.append(release)
        if rank not in self._arrived:
            self._arrived.add(rank)
            if len(self._arrived) == self._size:
                self._fences.enter("import", (), b"", lambda _: self.decide(has_world=True))

    def decide(self, has_world: bool) -> None:
        if self.has_world is None:
            self.has_world = has_world
            while self._held:
                self._held.pop()(has_world)
