"""Decides how every variable of a program is split, and how each op works on parts.

Each variable has one placement, in which it is kept between ops. That placement is:

- the variable's annotation, if it has one;
- for a gradient, the placement of the variable whose gradient it is;
- for any other result of an op, the placement that the op yields;
- for an input with no annotation, the placement that its first use needs.

The ops are visited once, in order. For each op, the placements that are already known decide which
of its rule's factors are split, and along which dimensions of the mesh. An op may need an input in
another placement than the one that it is kept in. partition.py then converts the input.
"""

from typing import NamedTuple

from oarlock.graph.mesh import REPLICATED, Placement, ProcessMesh
from oarlock.graph.program import Operator, Program, Variable
from oarlock.graph.rules import Dim, Dims, Rule


class Decision(NamedTuple):
    """A decision says how one operator runs on the mesh."""

    inputs: list[Placement]  # the placements that the op needs
    output: Placement  # the placement that the op yields
    partial: list[int]  # the mesh dimensions along which the ranks' outputs must be added up
    communicates: bool  # whether an input must be gathered, or the output added up


class Completion:
    """Holds the placements and the decisions for a main program and its startup program."""

    def __init__(self) -> None:
        self.placements: dict[str, Placement] = {}  # by the variable's name
        self.decisions: dict[Operator, Decision] = {}
        self.mesh: ProcessMesh | None = None

    def complete(self, program: Program) -> ProcessMesh:
        """Place every variable of the program, decide on every operator, and return the mesh.

        A program may be completed again after it has grown. Earlier decisions then stay.
        """
        block = program.global_block()
        for name, variable in block.vars.items():
            self._read_annotation(name, variable)
        if not self.mesh:
            raise ValueError("the program has nothing to shard; mark a variable with shard_tensor")
        for operator in block.ops:
            if operator not in self.decisions:
                self.decisions[operator] = self._decide(operator, self.mesh)
        # The variables that remain are those that no op uses.
        for name, variable in block.vars.items():
            self.placements.setdefault(name, Placement(self.mesh, (REPLICATED,) * variable.ndim))
        return self.mesh

    def _read_annotation(self, name: str, variable: Variable) -> None:
        if variable.table:
            raise ValueError(f"the sparse table {name} is split by parameter servers, not a mesh")
        annotation = variable.annotation
        if annotation is None:
            return
        if self.mesh is None:
            self.mesh = annotation.process_mesh
        if annotation.process_mesh != self.mesh:
            raise ValueError(f"a program has one mesh; {name} is not on {self.mesh}")
        self.placements.setdefault(name, annotation)

    def _decide(self, operator: Operator, mesh: ProcessMesh) -> Decision:
        """Decide how an operator runs, and place those of its variables that have no placement."""
        output = operator.output
        rule = operator.op.rule(*[each._shape for each in operator.inputs], **operator.attrs)
        if output.primal is not None:
            self.placements.setdefault(output.name, self.placements[output.primal.name])
        splits = self._choose_splits(operator, rule)

        def placement_for(dims: Dims) -> Placement:
            return Placement(mesh, tuple(splits.get(dim, REPLICATED) for dim in dims))

        needed = [placement_for(dims) for dims in rule.inputs]
        gathers = False
        for variable, wanted in zip(operator.inputs, needed, strict=True):
            held = self.placements.setdefault(variable.name, wanted)
            if _needs_gathering(held, wanted):
                gathers = True
        yielded = placement_for(rule.output)
        self.placements.setdefault(output.name, yielded)
        partial = sorted(mesh_dim for dim, mesh_dim in splits.items() if dim in rule.summed)
        return Decision(needed, yielded, partial, communicates=gathers or bool(partial))

    def _choose_splits(self, operator: Operator, rule: Rule) -> dict[Dim, int]:
        """Return the factors to split, each with the mesh dimension that splits it.

        A factor is split as in the first variable that has it split. A mesh dimension can split
        only one factor of an op. So if matmul's `x` has its rows split along a dimension, and `w`
        its columns along the same dimension, then `x` wins and `w` is gathered.
        """
        candidates = list(zip(operator.inputs, rule.inputs, strict=True))
        # An output that has a placement comes before the inputs, unless it is a gradient. Thus a
        # gradient op decides as its forward op did, and can reuse that op's converted inputs.
        if operator.output.primal is None and operator.inputs:
            candidates.insert(0, (operator.output, rule.output))

        splits: dict[Dim, int] = {}
        for variable, dims in candidates:
            placement = self.placements.get(variable.name)
            if placement is None:
                continue
            for dim, mesh_dim in zip(dims, placement.dims, strict=True):
                is_available = mesh_dim != REPLICATED and mesh_dim not in splits.values()
                if is_available and rule.can_split(dim):
                    splits.setdefault(dim, mesh_dim)
        return splits


def _needs_gathering(held: Placement, wanted: Placement) -> bool:
    """Say whether an axis is split in `held`, and is not split in the same way in `wanted`."""
    return any(
        held_dim not in (REPLICATED, wanted_dim)
        for held_dim, wanted_dim in zip(held.dims, wanted.dims, strict=True)
    )
