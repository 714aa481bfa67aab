"""Meshes of ranks, and the records that say how a program's values are spread over a mesh.

A mesh arranges ranks in a grid, and names the grid's dimensions. Each axis of a value is either
split along one of those dimensions, or replicated, which means that every rank has all of it.

    mesh = ProcessMesh([[0, 1], [2, 3]], ["data", "model"])

On this mesh, a [6, 8] matrix with the placement `dims=(REPLICATED, 1)` has its columns split along
"model". Ranks 0 and 2 hold columns 0 to 3, and ranks 1 and 3 hold columns 4 to 7.

The passes that shard a program are in sharding/.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from oarlock.graph import randomness
from oarlock.graph.devices import library_of, working_on
from oarlock.graph.parts import group_of, join_parts, span, take_part
from oarlock.graph.rules import UNKNOWN, Shape
from oarlock.kernels.group import Group
from oarlock.kernels.world import init

REPLICATED = -1


class ProcessMesh:
    """A grid of the job's ranks, given as a list or nested lists. Each dimension has a name."""

    def __init__(self, mesh: Any, dim_names: Sequence[str] | None = None) -> None:
        self.mesh = np.array(mesh)
        self.process_ids = self.mesh.ravel().tolist()
        self.shape = list(self.mesh.shape)
        self.ndim = self.mesh.ndim
        if (
            self.mesh.dtype.kind not in "iu"
            or self.ndim == 0
            or min(self.process_ids) < 0
            or has_duplicates(self.process_ids)
        ):
            raise ValueError(
                f"a mesh is a list of different ranks, or lists of those, not {mesh!r}"
            )
        self.dim_names = list(dim_names or [f"d{dim}" for dim in range(self.ndim)])
        if has_duplicates(self.dim_names) or len(self.dim_names) != self.ndim:
            raise ValueError(f"the mesh needs {self.ndim} different dim_names, not {dim_names}")

    def _ranks_along(self, mesh_dim: int, rank: int) -> tuple[int, ...]:
        """Return the ranks on the line through `rank` that runs along one dimension.

        In the mesh [[0, 1], [2, 3]], rank 2 gets (0, 2) for dimension 0 and (2, 3) for dimension 1.
        """
        coordinates: list[Any] = np.argwhere(self.mesh == rank)[0].tolist()
        coordinates[mesh_dim] = slice(None)
        return tuple(self.mesh[tuple(coordinates)].tolist())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessMesh) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"ProcessMesh({self.mesh.tolist()}, dim_names={self.dim_names})"


def has_duplicates(items: Sequence[object]) -> bool:
    return len(set(items)) < len(items)


class Placement(NamedTuple):
    """A placement says how one value is spread over a mesh.

    For each axis of the value, `dims` holds the mesh dimension that splits it, or REPLICATED.
    """

    process_mesh: ProcessMesh
    dims: tuple[int, ...]

    @property
    def dims_mapping(self) -> list[int]:
        """Return `dims` under Paddle's name."""
        return list(self.dims)

    def with_axis(self, axis: int, mesh_dim: int) -> "Placement":
        """Return a placement in which `mesh_dim` splits this axis, and the other axes are alike."""
        dims = list(self.dims)
        dims[axis] = mesh_dim
        return Placement(self.process_mesh, tuple(dims))

    def splits(self, rank: int) -> list[tuple[int, tuple[int, ...]]]:
        """Return each axis that is split, with the ranks among which `rank` shares that axis."""
        return [
            (axis, self.process_mesh._ranks_along(mesh_dim, rank))
            for axis, mesh_dim in enumerate(self.dims)
            if mesh_dim != REPLICATED
        ]

    def local_shape(self, shape: Shape, rank: int) -> Shape:
        """Return the shape of the part that `rank` holds of a value with this whole shape."""
        lengths = list(shape)
        for axis, ranks in self.splits(rank):
            if shape[axis] != UNKNOWN:
                part = span(shape[axis], ranks.index(rank), len(ranks))
                lengths[axis] = part.stop - part.start
        return tuple(lengths)

    def __str__(self) -> str:
        if all(mesh_dim == REPLICATED for mesh_dim in self.dims):
            return "replicated"
        names = dict(enumerate(self.process_mesh.dim_names))
        names[REPLICATED] = "-"
        return f"split as [{', '.join(names[mesh_dim] for mesh_dim in self.dims)}]"


@dataclass
class Layout:
    """A layout relates the variables of one rank's program to those of the serial program.

    Feeds, fetches and files hold whole values, as in the serial program. The rank's program works
    on parts, and the layout converts between the two.
    """

    mesh: ProcessMesh
    rank: int
    placements: dict[str, Placement] = field(default_factory=dict)  # by the variable's name
    shapes: dict[str, Shape] = field(default_factory=dict)  # whole shapes, by the variable's name

    @property
    def group(self) -> Group:
        """Return the group of all ranks in the mesh."""
        return group_of(tuple(self.mesh.process_ids))

    def own_part(self, name: str, array: Any) -> Any:
        """Return this rank's part of a variable's whole value."""
        for axis, ranks in self.placements[name].splits(self.rank):
            part = ranks.index(self.rank)
            with working_on(array):
                array = take_part(None, array, axis=axis, part=part, parts=len(ranks))
        return array

    def whole(self, name: str, array: Any) -> Any:
        """Gather a variable's whole value from the ranks' parts. Every rank must call this."""
        for axis, ranks in self.placements[name].splits(self.rank):
            with working_on(array):
                array = join_parts(library_of(array), array, axis=axis, ranks=ranks)
        return array

    def prepare_run(self, draws_random_numbers: bool) -> None:
        """Check that the program is this rank's, and make all ranks draw the same numbers."""
        own_rank = init().rank
        if own_rank != self.rank:
            raise ValueError(
                f"this is rank {own_rank}, and the program is that of rank {self.rank}"
            )
        if draws_random_numbers:
            bits = randomness.generator().bit_generator
            bits.state = self.group.broadcast_object(bits.state)
