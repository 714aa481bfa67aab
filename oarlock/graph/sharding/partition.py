"""Writes one rank's program from a serial program and the decisions of completion.py.

Each serial operator becomes up to four things, in this order:

1. ops that convert its inputs to the placements that it needs;
2. the op itself, on this rank's parts;
3. an all-reduce, if each rank has computed only a partial sum;
4. ops that convert the result to the placement that its variable is kept in.

A variable's value in a second placement gets a variable of its own, named as in `x#1`.
"""

import copy
from typing import Any, NamedTuple

from oarlock.graph.mesh import REPLICATED, Layout, Placement
from oarlock.graph.ops.collective import ALL_GATHER, ALL_REDUCE, PART
from oarlock.graph.program import FORWARD, Operator, Program, Variable
from oarlock.graph.sharding.completion import Completion, Decision
from oarlock.graph.table import Op
from oarlock.kernels.world import init


class OpAttributes(NamedTuple):
    """Describes an operator of a rank's program, under Paddle's names."""

    impl_type: str  # the op's name if its rule forces communication, else "default"
    inputs_dist_attrs: dict[str, Placement]
    outputs_dist_attrs: dict[str, Placement]


def parallelize(
    main_program: Program, startup_program: Program, rank: int | None = None
) -> tuple[Program, Program]:
    """Return the main and startup programs of one rank, by default the calling rank.

    With an explicit `rank` the call needs no job, so any rank's program can be inspected.
    """
    if rank is None:
        rank = init().rank
    # The main program comes first, because its ops decide how the parameters are split.
    completion = Completion()
    main = Partition(completion, main_program, rank)
    startup = Partition(completion, startup_program, rank)
    return main.program, startup.program


class Partition:
    """Writes one rank's part of a serial program into `self.program`."""

    def __init__(self, completion: Completion, serial: Program, rank: int) -> None:
        mesh = completion.complete(serial)
        if rank not in mesh.process_ids:
            raise ValueError(f"rank {rank} is not in {mesh}")
        self._layout = Layout(mesh, rank)
        self.program = Program()
        self.program.layout = self._layout
        self.attributes: dict[Operator, OpAttributes] = {}
        self._block = self.program.global_block()
        self._role = FORWARD  # that of the serial operator that is being translated
        # For each variable's name, this holds the variables with its value in other placements.
        self._converted: dict[str, dict[Placement, Variable]] = {}
        for name, variable in serial.global_block().vars.items():
            self._declare(variable, name, completion.placements[name])
        for operator in serial.global_block().ops:
            self._translate(operator, completion.decisions[operator])

    def _translate(self, operator: Operator, decision: Decision) -> None:
        """Append the ops that do this rank's share of one serial operator."""
        self._role = operator.role
        inputs = [
            self._converted_input(self._block.vars[each.name], wanted)
            for each, wanted in zip(operator.inputs, decision.inputs, strict=True)
        ]
        target = self._block.vars[operator.output.name]
        target_placement = self._layout.placements[target.name]
        output = target
        if decision.output != target_placement:
            output = self._declare_copy(target, decision.output)

        impl_type = "default"
        if decision.communicates:
            impl_type = operator.type
        self._emit(operator.op, inputs, output, operator.attrs, impl_type)
        for mesh_dim in decision.partial:
            attrs = {"op": "sum", "ranks": self._ranks_along(mesh_dim)}
            self._emit(ALL_REDUCE, [output], output, attrs)

        # The target has a new value, so its earlier conversions are out of date.
        self._converted[target.name] = {decision.output: output}
        if output is not target:
            self._reshard(output, target_placement, into=target)

    def _converted_input(self, variable: Variable, wanted: Placement) -> Variable:
        """Return a variable with this one's value in a placement. A conversion is made once."""
        if self._layout.placements[variable.name] == wanted:
            return variable
        conversions = self._converted.setdefault(variable.name, {})
        if wanted not in conversions:
            conversions[wanted] = self._reshard(variable, wanted)
        return conversions[wanted]

    def _reshard(
        self, variable: Variable, wanted: Placement, into: Variable | None = None
    ) -> Variable:
        """Append the ops that bring a variable's value into another placement.

        They gather each axis that is split in the wrong way, and then cut each axis that is yet to
        be split. Return the variable that holds the result, which is `into` if that is given.
        """
        held = self._layout.placements[variable.name]
        wrong_axes = [axis for axis, dim in enumerate(held.dims) if dim != wanted.dims[axis]]
        to_gather = [axis for axis in wrong_axes if held.dims[axis] != REPLICATED]
        to_cut = [axis for axis in wrong_axes if wanted.dims[axis] != REPLICATED]

        def append_step(op: Op, source: Variable, placement: Placement, **attrs: Any) -> Variable:
            if into is not None and placement == wanted:
                output = into
            else:
                output = self._declare_copy(source, placement)
            self._emit(op, [source], output, attrs)
            return output

        for axis in to_gather:
            ranks = self._ranks_along(held.dims[axis])
            held = held.with_axis(axis, REPLICATED)
            variable = append_step(ALL_GATHER, variable, held, axis=axis, ranks=ranks)
        for axis in to_cut:
            ranks = self._ranks_along(wanted.dims[axis])
            held = held.with_axis(axis, wanted.dims[axis])
            part = ranks.index(self._layout.rank)
            variable = append_step(PART, variable, held, axis=axis, part=part, parts=len(ranks))
        return variable

    def _ranks_along(self, mesh_dim: int) -> tuple[int, ...]:
        return self._layout.mesh._ranks_along(mesh_dim, self._layout.rank)

    def _declare(self, serial: Variable, name: str, placement: Placement) -> Variable:
        """Add a variable for this rank's part of a serial variable."""
        self._layout.placements[name] = placement
        self._layout.shapes[name] = serial._shape
        local = copy.copy(serial)
        local.block = self._block
        local.name = name
        local._origin = None
        local._lengths = placement.local_shape(serial._shape, self._layout.rank)
        self._block.vars[name] = local
        return local

    def _declare_copy(self, variable: Variable, placement: Placement) -> Variable:
        """Add a variable, such as `x#1`, that can hold this one's value in another placement."""
        whole = Variable(self._block, "", self._layout.shapes[variable.name], variable.dtype)
        stem = variable.name.partition("#")[0]
        number = 1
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
        """Append an operator to the rank's program, and record its attributes."""
        operator = Operator(op, inputs, output, attrs, self._role)
        self._block.ops.append(operator)
        placements = self._layout.placements
        self.attributes[operator] = OpAttributes(
            impl_type,
            inputs_dist_attrs={each.name: placements[each.name] for each in inputs},
            outputs_dist_attrs={output.name: placements[output.name]},
        )
