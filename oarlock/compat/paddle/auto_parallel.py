"""This module provides Paddle 3's `shard_tensor` and `reshard`, and its `auto_parallel`.

A Paddle script shards a program in two steps. A `Completer` works out how every variable is split,
and a `Partitioner` then builds one rank's program. oarlock's own `static.parallelize` runs the same
two passes in one call.
"""

import functools
import warnings
from typing import Any

from oarlock import train
from oarlock.graph.mesh import REPLICATED, ProcessMesh
from oarlock.graph.ops.sources import assign
from oarlock.graph.program import Operator, Program, Variable
from oarlock.graph.sharding import annotation
from oarlock.graph.sharding.completion import Completion
from oarlock.graph.sharding.partition import OpAttributes, Partition
from oarlock.graph.tensor import Tensor
from oarlock.train.parameter import Parameter


def shard_tensor(
    data: Any,
    mesh: ProcessMesh,
    placements: Any,
    dtype: Any = None,
    place: Any = None,  # It has no effect, because every rank computes in its own place.
    stop_gradient: bool | None = None,
) -> Any:
    """This is `static.shard_tensor` with Paddle 3's arguments, so it also takes plain data."""
    x = data
    if not isinstance(data, Parameter):
        x = train.to_tensor(data, dtype, stop_gradient=getattr(data, "stop_gradient", True))
    if isinstance(x, Tensor):
        _label(x, mesh, placements)
    elif x.annotation is None:
        annotation.shard_tensor(x, mesh, placements)
    else:  # As in Paddle, what an earlier call has returned keeps its placements.
        x = annotation.reshard(x, mesh, placements)
    if stop_gradient is not None:
        x.stop_gradient = stop_gradient
    return x


def reshard(dist_tensor: Any, mesh: ProcessMesh, placements: Any) -> Any:
    """This is `static.reshard`, which here also takes an eager tensor."""
    if not isinstance(dist_tensor, Tensor):
        return annotation.reshard(dist_tensor, mesh, placements)
    result = assign(dist_tensor)
    _label(result, mesh, placements)
    return result


def _label(tensor: Any, mesh: ProcessMesh, placements: Any) -> None:
    """Give an eager tensor its placements, and leave it whole, since the passes need a program.

    Paddle's ops treat a sharded tensor as its whole value, so the results are the same.
    """
    placement = annotation.read_placement(tensor, mesh, placements)
    tensor.process_mesh = mesh
    tensor.placements = [*placements, *[annotation.Replicate()] * (mesh.ndim - len(placements))]
    if set(placement.dims) - {REPLICATED}:
        _warn_once_of_whole_tensors()


@functools.cache
def _warn_once_of_whole_tensors() -> None:
    warnings.warn(
        "oarlock splits only static programs, so every rank keeps all of an eager tensor and does "
        "all the work; to divide it, call enable_static() and oarlock.train.static.parallelize",
        stacklevel=4,
    )


class _BlockState:
    """Paddle analyses a program's nested blocks with this object.

    Its methods do nothing here, because an oarlock program has only one block.
    """

    def parse_forward_blocks(self, program: Program) -> None:
        pass

    parse_backward_blocks = parse_forward_blocks


class DistributedContext:
    """A DistributedContext holds what the `Completer` and the `Partitioner` have found out."""

    def __init__(self) -> None:
        self.block_state = _BlockState()
        self.dist_op_context = None
        self.completion = Completion()
        self.attributes: dict[Operator, OpAttributes] = {}

    def get_op_dist_attr_for_program(self, op: Operator) -> OpAttributes | None:
        """Return how an op of a partitioned program is sharded, or None for any other op."""
        return self.attributes.get(op)


class Completer:
    """A Completer extends the user's `shard_tensor` annotations to all variables of a program."""

    def __init__(self, dist_context: DistributedContext) -> None:
        self._completion = dist_context.completion

    def complete_forward_annotation(self, serial_main_program: Program) -> Program:
        self._completion.complete(serial_main_program)
        return serial_main_program

    # Paddle has a pass for each phase of training. Here one pass handles every kind of op.
    complete_backward_annotation = complete_forward_annotation
    complete_update_annotation = complete_forward_annotation


class Partitioner:
    """A Partitioner builds the programs that one rank runs, from programs that are completed."""

    def __init__(self, dist_context: DistributedContext, rank_id: int = 0) -> None:
        self._context = dist_context
        self._rank = rank_id

    def partition(
        self, main: Program, startup: Program, params_grads: list[tuple[Variable, Variable]]
    ) -> tuple[Program, Program, list[Any]]:
        """Return the rank's main program, its startup program and its version of `params_grads`."""
        main_part = Partition(self._context.completion, main, self._rank)
        startup_part = Partition(self._context.completion, startup, self._rank)
        self._context.attributes |= main_part.attributes
        self._context.attributes |= startup_part.attributes
        block = main_part.program.global_block()
        pairs = [(block.var(weight.name), block.var(grad.name)) for weight, grad in params_grads]
        return main_part.program, startup_part.program, pairs
