"""Meshes of ranks, and how a value is spread over one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from oarlock.graph import randomness
from oarlock.graph.devices import library_of, working_on
from oarlock.graph.ops.collective import group_of, join_parts, span, take_part
from oarlock.graph.program import Variable
from oarlock.graph.rules import UNKNOWN, Shape
from oarlock.kernels.group import Group
from oarlock.kernels.world import init

REPLICATED = -1


class ProcessMesh:
    """Ranks of the job, as a list or as nested lists, with a name for each dimension."""

    def __init__(self, mesh: Any, dim_names: Sequence[str] | None = None) -> None:
        self.mesh = np.array(mesh)
        ids = self.process_ids = self.mesh.ravel().tolist()
        if (
            self.mesh.dtype.kind not in "iu"
            or not self.mesh.ndim
            or min(ids) < 0
            or len(set(ids)) < len(ids)
        ):
            raise ValueError(
                f"a mesh is a list of different ranks, or lists of those, not {mesh!r}"
            )
        self.shape, self.ndim = list(self.mesh.shape), self.mesh.ndim
        self.dim_names = list(dim_names or (f"d{axis}" for axis in range(self.ndim)))
        if not len(set(self.dim_names)) == len(self.dim_names) == self.ndim:
            raise ValueError(f"the mesh needs {self.ndim} different dim_names, not {dim_names}")

    def _line(self, rank: int, axis: int) -> tuple[int, ...]:
        """The ranks that differ from this one only along an axis, and itself."""
        place: list[Any] = np.argwhere(self.mesh == rank)[0].tolist()
        place[axis] = slice(None)
        return tuple(self.mesh[tuple(place)].tolist())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessMesh) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"ProcessMesh({self.mesh.tolist()}, dim_names={self.dim_names})"


class Placement(NamedTuple):
    process_mesh: ProcessMesh
    dims: tuple[int, ...]  # for each axis of the value, the mesh's that splits it, or REPLICATED

    @property
    def dims_mapping(self) -> list[int]:
        return list(self.dims)

    def splits(self, rank: int) -> list[tuple[int, tuple[int, ...]]]:
        """Each axis that is split, with the ranks that hold its parts."""
        axes = ((axis, along) for axis, along in enumerate(self.dims) if along != REPLICATED)
        return [(axis, self.process_mesh._line(rank, along)) for axis, along in axes]

    def local_shape(self, shape: Shape, rank: int) -> Shape:
        lengths = list(shape)
        for axis, ranks in self.splits(rank):
            if shape[axis] != UNKNOWN:
                part = span(shape[axis], ranks.index(rank), len(ranks))
                lengths[axis] = part.stop - part.start
        return tuple(lengths)

    def __str__(self) -> str:
        names = self.process_mesh.dim_names
        if set(self.dims) <= {REPLICATED}:
            return "replicated"
        return f"split as [{', '.join('-' if d == REPLICATED else names[d] for d in self.dims)}]"


def shard_tensor(
    x: Variable, process_mesh: ProcessMesh, shard_spec: Sequence[str | None] | None = None
) -> Variable:
    """Notes, for each axis of `x`, the dimension of the mesh that splits it, or None."""
    if not isinstance(x, Variable):
        raise TypeError(f"only a program's variables can be sharded, not a {type(x).__name__}")
    names, spec = process_mesh.dim_names, list(shard_spec or [None] * x.ndim)
    used = [name for name in spec if name is not None]
    if len(spec) != x.ndim or not set(used) <= set(names) or len(set(used)) < len(used):
        raise ValueError(
            f"shard_spec needs None or one of {names}, at most once each, "
            f"for each axis of {x!r}; not {spec}"
        )
    axes = (REPLICATED if name is None else names.index(name) for name in spec)
    dims = (REPLICATED if axis < 0 or process_mesh.shape[axis] == 1 else axis for axis in axes)
    x.annotation = Placement(process_mesh, tuple(dims))
    return x


@dataclass
class Layout:
    """How one rank's variables relate to the serial program's, which feeds and fetches follow."""

    mesh: ProcessMesh
    rank: int
    placements: dict[str, Placement] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)

    @property
    def group(self) -> Group:
        return group_of(tuple(self.mesh.process_ids))

    def own_part(self, name: str, array: Any) -> Any:
        for axis, ranks in self.placements[name].splits(self.rank):
            part = ranks.index(self.rank)
            with working_on(array):
                array = take_part(None, array, axis=axis, part=part, parts=len(ranks))
        return array

    def whole(self, name: str, array: Any) -> Any:
        for axis, ranks in self.placements[name].splits(self.rank):
            with working_on(array):
                array = join_parts(library_of(array), array, axis=axis, ranks=ranks)
        return array

    def prepare(self, draws: bool) -> None:
        """Before a run. If it draws random numbers, all ranks must draw the same."""
        if (own := init().rank) != self.rank:
            raise ValueError(f"this is rank {own}, and the program is that of rank {self.rank}")
        if draws:
            bits = randomness.generator().bit_generator
            bits.state = self.group.broadcast_object(bits.state)
