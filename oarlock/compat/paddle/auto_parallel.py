"""Paddle's objects for the passes that `static.parallelize` runs in one go."""

from typing import Any

from oarlock.graph.program import Operator, Program, Variable
from oarlock.graph.sharding.completion import Completion
from oarlock.graph.sharding.partition import OpAttributes, Partition


class _Blocks:
    """A program has one block, so there is nothing to find out."""

    def parse_forward_blocks(self, program: Program) -> None:
        pass

    parse_backward_blocks = parse_forward_blocks


class DistributedContext:
    def __init__(self) -> None:
        self.block_state = _Blocks()
        self.dist_op_context = None
        self.completion = Completion()
        self.attributes: dict[Operator, OpAttributes] = {}

    def get_op_dist_attr_for_program(self, op: Operator) -> OpAttributes | None:
        """For an op of a partitioned program."""
        return self.attributes.get(op)


class Completer:
    def __init__(self, dist_context: DistributedContext) -> None:
        self._completion = dist_context.completion

    def complete_forward_annotation(self, serial_main_program: Program) -> Program:
        self._completion.complete(serial_main_program)
        return serial_main_program

    complete_backward_annotation = complete_update_annotation = complete_forward_annotation


class Partitioner:
    def __init__(self, dist_context: DistributedContext, rank_id: int = 0) -> None:
        self._context, self._rank = dist_context, rank_id

    def partition(
        self, main: Program, startup: Program, params_grads: list[tuple[Variable, Variable]]
    ) -> tuple[Program, Program, list[Any]]:
        parts = [Partition(self._context.completion, each, self._rank) for each in (main, startup)]
        for part in parts:
            self._context.attributes |= part.attributes
        block = parts[0].program.global_block()
        pairs = [(block.var(weight.name), block.var(grad.name)) for weight, grad in params_grads]
        return parts[0].program, parts[1].program, pairs
