"""Lets the user say how a variable is split over a mesh."""

from collections.abc import Sequence

from oarlock.graph.mesh import REPLICATED, Placement, ProcessMesh, has_duplicates
from oarlock.graph.program import Variable


def shard_tensor(
    x: Variable, process_mesh: ProcessMesh, shard_spec: Sequence[str | None] | None = None
) -> Variable:
    """Annotate `x` with the way that it is split, and return it.

    For each axis of `x`, `shard_spec` names the mesh dimension that splits it, or holds None.
    For example, [None, "model"] splits a matrix's columns among the ranks along "model".
    """
    if not isinstance(x, Variable):
        raise TypeError(f"only a program's variables can be sharded, not a {type(x).__name__}")
    names = process_mesh.dim_names
    spec = list(shard_spec or [None] * x.ndim)
    used = [name for name in spec if name is not None]
    if len(spec) != x.ndim or not set(used) <= set(names) or has_duplicates(used):
        raise ValueError(
            f"shard_spec needs None or one of {names}, at most once each, "
            f"for each axis of {x!r}; not {spec}"
        )
    x.annotation = Placement(process_mesh, tuple(_mesh_dim(process_mesh, name) for name in spec))
    return x


def _mesh_dim(mesh: ProcessMesh, name: str | None) -> int:
    if name is None:
        return REPLICATED
    mesh_dim = mesh.dim_names.index(name)
    if mesh.shape[mesh_dim] == 1:
        # A split among one rank leaves the axis whole, and needs no collectives.
        return REPLICATED
    return mesh_dim
