"""Lets the user say how a variable is split over a mesh.

There are two notations. Paddle 2's has an item for each axis of the variable, and Paddle 3's has
one for each dimension of the mesh. On a mesh with the dimensions "data" and "model", these agree:

    [None, None, "model"]       [Replicate(), Shard(2)]
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oarlock.graph.mesh import REPLICATED, Placement, ProcessMesh, has_duplicates
from oarlock.graph.ops.sources import assign
from oarlock.graph.program import Variable, note_static_call, program_of
from oarlock.graph.sharding.completion import Completion
from oarlock.graph.value import Value


class _AlongDimension:
    """Says what one dimension of a mesh does to a variable. Paddle calls this a placement."""

    def is_shard(self, dim: int | None = None) -> bool:
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_replicated(self) -> bool:
        return isinstance(self, Replicate)

    def is_partial(self) -> bool:
        """Return False, because partial sums are added up as soon as they are made."""
        return False


@dataclass(frozen=True)
class Shard(_AlongDimension):
    """The ranks along a dimension of the mesh each hold a part of the variable's axis `dim`."""

    dim: int

    def get_dim(self) -> int:
        return self.dim


@dataclass(frozen=True)
class Replicate(_AlongDimension):
    """The ranks along a dimension of the mesh all hold the same values."""


def shard_tensor(
    x: Variable,
    process_mesh: ProcessMesh,
    shard_spec: Sequence[str | None] | Sequence[Shard | Replicate] | None = None,
) -> Variable:
    """Annotate `x` with the way that it is split, and return it.

    For each axis of `x`, `shard_spec` names the mesh dimension that splits it, or holds None.
    For example, [None, "model"] splits a matrix's columns among the ranks along "model". Or
    else it has a Shard or a Replicate for each dimension of the mesh.
    """
    x.annotation = _read_annotation(x, process_mesh, shard_spec)
    return x


def reshard(
    dist_tensor: Variable, mesh: ProcessMesh, placements: Sequence[Shard | Replicate]
) -> Variable:
    """Return a variable with the same value that is split in another way. Gradients pass back."""
    placement = _read_annotation(dist_tensor, mesh, placements)
    result: Variable = assign(dist_tensor)
    result.annotation = placement
    return result


def _completed(x: Variable) -> Placement | None:
    """Return how a variable will be split, or None if its program has no annotation at all."""
    program = program_of(x)
    if program.layout:
        return program.layout.placements[x.name]
    if not any(each.annotation for each in program.list_vars()):
        return None
    completion = Completion()
    completion.complete(program)
    return completion.placements[x.name]


def _placements(x: Variable) -> list[Shard | Replicate] | None:
    """Return how a variable is split, in Paddle 3's notation."""
    placement = _completed(x)
    if placement is None:
        return None
    mesh, dims = placement
    shards = {mesh_dim: Shard(axis) for axis, mesh_dim in enumerate(dims)}
    return [shards.get(mesh_dim, Replicate()) for mesh_dim in range(mesh.ndim)]


# The passes import Variable, so it gets these properties here, as it gets its methods from ops/.
_variable_class: Any = Variable
_variable_class.placements = property(_placements)
_variable_class.process_mesh = property(lambda x: getattr(_completed(x), "process_mesh", None))


def _read_annotation(
    x: Variable, process_mesh: ProcessMesh, given: Sequence[Any] | None
) -> Placement:
    note_static_call()
    if not isinstance(x, Variable):
        raise TypeError(
            f"only a program's variables can be sharded, not a {type(x).__name__}; "
            "call enable_static() before you make it"
        )
    return read_placement(x, process_mesh, given)


def read_placement(x: Value, process_mesh: ProcessMesh, given: Sequence[Any] | None) -> Placement:
    """Check the arguments of an annotation in either notation, and return what they mean."""
    if not isinstance(process_mesh, ProcessMesh):
        raise TypeError(f"the mesh must be a ProcessMesh, not {process_mesh!r}")
    if isinstance(given, _AlongDimension):
        raise TypeError(f"give a list with an item for each dimension of the mesh, not {given}")
    names = process_mesh.dim_names
    spec = list(given or [None] * x.ndim)
    if any(isinstance(each, _AlongDimension) for each in spec):
        spec = _by_axis(x, process_mesh, spec)
    used = [name for name in spec if name is not None]
    if len(spec) != x.ndim or not set(used) <= set(names) or has_duplicates(used):
        raise ValueError(
            f"shard_spec needs None or one of {names}, at most once each, "
            f"for each axis of {x!r}; not {spec}"
        )
    return Placement(process_mesh, tuple(_mesh_dim(process_mesh, name) for name in spec))


def _by_axis(x: Value, mesh: ProcessMesh, placements: list[Any]) -> list[str | None]:
    """Translate Paddle 3's notation. As in Paddle, a dimension with no item replicates."""
    spec: list[str | None] = [None] * x.ndim
    for mesh_dim, each in enumerate(placements):
        if isinstance(each, Replicate):
            continue
        if not isinstance(each, Shard):
            raise TypeError(f"each of the placements is a Shard or a Replicate, unlike {each!r}")
        if mesh_dim >= mesh.ndim:
            raise ValueError(f"{placements} has more items than {mesh} has dimensions")
        if each.dim not in range(-x.ndim, x.ndim):
            raise ValueError(f"{each} names no axis of {x!r}")
        if spec[each.dim] is not None:
            raise ValueError(
                f"only one dimension of the mesh can split an axis, unlike {placements}"
            )
        spec[each.dim] = mesh.dim_names[mesh_dim]
    return spec


def _mesh_dim(mesh: ProcessMesh, name: str | None) -> int:
    if name is None:
        return REPLICATED
    mesh_dim = mesh.dim_names.index(name)
    if mesh.shape[mesh_dim] == 1:
        # A split among one rank leaves the axis whole, and needs no collectives.
        return REPLICATED
    return mesh_dim
