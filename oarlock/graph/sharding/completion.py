"""Decides, op by op, which factors are split along which axes of the mesh.

A variable rests in one placement: its annotation; for a gradient, that of its variable; else
whatever its op yields. An input with no annotation takes the one that its first use wants.
"""

from typing import NamedTuple

from oarlock.graph.program import Operator, Program, Variable
from oarlock.graph.rules import Dims
from oarlock.graph.sharding.mesh import REPLICATED, Placement, ProcessMesh


class Decision(NamedTuple):
    inputs: list[Placement]  # as the op needs them
    output: Placement
    partial: list[int]  # the mesh's axes along which the ranks' outputs are yet to be added up
    communicates: bool


class Completion:
    def __init__(self) -> None:
        self.resting: dict[str, Placement] = {}
        self.decisions: dict[Operator, Decision] = {}
        self.mesh: ProcessMesh | None = None

    def complete(self, program: Program) -> ProcessMesh:
        """Ops that it has seen before keep their decisions."""
        block = program.global_block()
        for name, variable in block.vars.items():
            if variable.table:
                raise ValueError(
                    f"the sparse table {name} is split by parameter servers, not a mesh"
                )
            if annotation := variable.annotation:
                self.mesh = self.mesh or annotation.process_mesh
                if annotation.process_mesh != self.mesh:
                    raise ValueError(f"a program has one mesh; {name} is not on {self.mesh}")
                self.resting.setdefault(name, annotation)
        if not self.mesh:
            raise ValueError("the program has nothing to shard; mark a variable with shard_tensor")
        for operator in block.ops:
            if operator not in self.decisions:
                self.decisions[operator] = self._decide(operator, self.mesh)
        for name, variable in block.vars.items():
            self.resting.setdefault(name, Placement(self.mesh, (REPLICATED,) * variable.ndim))
        return self.mesh

    def _decide(self, operator: Operator, mesh: ProcessMesh) -> Decision:
        inputs, output = operator.inputs, operator.output
        rule = operator.op.rule(*(each._shape for each in inputs), **operator.attrs)
        if output.primal is not None:
            self.resting.setdefault(output.name, self.resting[output.primal.name])
        voters: list[tuple[Variable, Dims]] = list(zip(inputs, rule.inputs, strict=True))
        # A gradient op thus decides as its forward op did, whose copies then serve again.
        if output.primal is None and output.name in self.resting and inputs:
            voters.insert(0, (output, rule.output))

        axes: dict[str | int, int] = {}
        for variable, dims in voters:
            if placement := self.resting.get(variable.name):
                for dim, axis in zip(dims, placement.dims, strict=True):
                    if axis not in (REPLICATED, *axes.values()) and rule.can_split(dim):
                        axes.setdefault(dim, axis)

        def placed(dims: Dims) -> Placement:
            return Placement(mesh, tuple(axes.get(dim, REPLICATED) for dim in dims))

        needed = list(map(placed, rule.inputs))
        partial = sorted(axis for dim, axis in axes.items() if dim in rule.summed)
        gathers = False
        for variable, wanted in zip(inputs, needed, strict=True):
            held = self.resting.setdefault(variable.name, wanted)
            pairs = zip(held.dims, wanted.dims, strict=True)
            gathers |= any(axis not in (REPLICATED, due) for axis, due in pairs)
        self.resting.setdefault(output.name, placed(rule.output))
        return Decision(needed, placed(rule.output), partial, gathers or bool(partial))
