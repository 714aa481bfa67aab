"""Writes one rank's program. Every collective in it comes from `reshard`."""

import copy
from typing import Any, NamedTuple

from oarlock.graph.ops.collective import ALL_GATHER, ALL_REDUCE, PART
from oarlock.graph.program import Operator, Program, Variable
from oarlock.graph.sharding.completion import Completion
from oarlock.graph.sharding.mesh import REPLICATED, Layout, Placement
from oarlock.graph.table import Op
from oarlock.kernels.world import init


class OpAttributes(NamedTuple):
    impl_type: str  # the op's name if its rule forces communication, else "default"
    inputs_dist_attrs: dict[str, Placement]
    outputs_dist_attrs: dict[str, Placement]


def parallelize(
    main_program: Program, startup_program: Program, rank: int | None = None
) -> tuple[Program, Program]:
    """One rank's main and startup programs; by default, this one's. With a rank it needs no job."""
    completion, rank = Completion(), init().rank if rank is None else rank
    main = Partition(completion, main_program, rank)
    return main.program, Partition(completion, startup_program, rank).program


class Partition:
    def __init__(self, completion: Completion, serial: Program, rank: int) -> None:
        mesh = completion.complete(serial)
        if rank not in mesh.process_ids:
            raise ValueError(f"rank {rank} is not in {mesh}")
        self.program = Program()
        self.program.layout = self._layout = Layout(mesh, rank)
        self.attributes: dict[Operator, OpAttributes] = {}
        self._block = self.program.global_block()
        self._copies: dict[tuple[str, Placement], Variable] = {}
        for name, variable in serial.global_block().vars.items():
            self._declare(variable, name, completion.resting[name])
        for operator in serial.global_block().ops:
            self._role = operator.role
            decision = completion.decisions[operator]
            inputs = [
                self._reshard(self._block.vars[each.name], wanted)
                for each, wanted in zip(operator.inputs, decision.inputs, strict=True)
            ]
            home = self._block.vars[operator.output.name]
            resting = self._layout.placements[home.name]
            output = home if decision.output == resting else self._like(home, decision.output)
            impl_type = operator.type if decision.communicates else "default"
            self._emit(operator.op, inputs, output, operator.attrs, impl_type)
            for axis in decision.partial:
                self._emit(
                    ALL_REDUCE, [output], output, {"op": "sum", "ranks": mesh._line(rank, axis)}
                )
            self._copies = {key: v for key, v in self._copies.items() if key[0] != home.name}
            self._copies[home.name, decision.output] = output
            self._reshard(output, resting, home)

    def _reshard(
        self, variable: Variable, wanted: Placement, into: Variable | None = None
    ) -> Variable:
        """Gathers each axis that is split wrongly, and then cuts those that are yet to be."""
        layout, key = self._layout, (variable.name, wanted)
        held = layout.placements[variable.name]
        if held == wanted:
            return variable
        if into is None and key in self._copies:
            return self._copies[key]
        wrong = [axis for axis, along in enumerate(held.dims) if along != wanted.dims[axis]]
        steps = [(axis, REPLICATED) for axis in wrong if held.dims[axis] != REPLICATED]
        steps += [(axis, wanted.dims[axis]) for axis in wrong if wanted.dims[axis] != REPLICATED]
        for axis, along in steps:
            ranks = layout.mesh._line(layout.rank, max(along, held.dims[axis]))
            held = held._replace(dims=(*held.dims[:axis], along, *held.dims[axis + 1 :]))
            output = into if into is not None and held == wanted else self._like(variable, held)
            if along == REPLICATED:
                self._emit(ALL_GATHER, [variable], output, {"axis": axis, "ranks": ranks})
            else:
                attrs = {"axis": axis, "part": ranks.index(layout.rank), "parts": len(ranks)}
                self._emit(PART, [variable], output, attrs)
            variable = output
        self._copies[key] = variable
        return variable

    def _declare(self, serial: Variable, name: str, placement: Placement) -> Variable:
        layout, local = self._layout, copy.copy(serial)
        layout.placements[name], layout.shapes[name] = placement, serial._shape
        local.block, local.name, local._origin = self._block, name, None
        local._lengths = placement.local_shape(serial._shape, layout.rank)
        self._block.vars[name] = local
        return local

    def _like(self, variable: Variable, placement: Placement) -> Variable:
        whole = Variable(self._block, "", self._layout.shapes[variable.name], variable.dtype)
        stem, number = variable.name.partition("#")[0], 1
        while f"{stem}#{number}" in self._block.vars:
            number += 1
        return self._declare(whole, f"{stem}#{number}", placement)

    def _emit(
        self,
        op: Op,
        inputs: list[Variable],
        output: Variable,
        attrs: dict[str, Any],
        impl_type: str = "default",
    ) -> None:
        operator, placements = (
            Operator(op, inputs, output, attrs, self._role),
            self._layout.placements,
        )
        self._block.ops.append(operator)
        self.attributes[operator] = OpAttributes(
            impl_type,
            {each.name: placements[each.name] for each in inputs},
            {output.name: placements[output.name]},
        )
