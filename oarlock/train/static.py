"""The public names for building, running and sharding static programs, as in `paddle.static`."""

import os
from collections.abc import Sequence
from typing import Any

from oarlock.env import values
from oarlock.graph import devices, program
from oarlock.graph.backward import append_backward
from oarlock.graph.compiled import CompiledProgram
from oarlock.graph.devices import CPU, Place
from oarlock.graph.dispatch import apply
from oarlock.graph.executor import Executor
from oarlock.graph.mesh import ProcessMesh
from oarlock.graph.ops import collective
from oarlock.graph.ops.layout import flatten
from oarlock.graph.ops.subscripts import setitem
from oarlock.graph.program import (
    Program,
    Variable,
    data,
    default_main_program,
    default_startup_program,
    program_guard,
)
from oarlock.graph.scope import Scope, global_scope, scope_guard
from oarlock.graph.sharding.annotation import Replicate, Shard, reshard, shard_tensor
from oarlock.graph.sharding.partition import parallelize
from oarlock.kernels.validation import check_op
from oarlock.train import nn
from oarlock.train.checkpoint import load_program as load
from oarlock.train.checkpoint import save_program as save
from oarlock.train.inference import load_inference_model, save_inference_model
from oarlock.train.nn.embedding import sparse_embedding
from oarlock.train.running_auc import auc

__all__ = [
    "CompiledProgram",
    "Executor",
    "ProcessMesh",
    "Program",
    "Replicate",
    "Scope",
    "Shard",
    "Variable",
    "all_gather",
    "all_reduce",
    "append_backward",
    "auc",
    "broadcast",
    "cpu_places",
    "cuda_places",
    "data",
    "default_main_program",
    "default_startup_program",
    "fc",
    "global_scope",
    "load",
    "load_inference_model",
    "parallelize",
    "program_guard",
    "reduce",
    "reshard",
    "save",
    "save_inference_model",
    "scope_guard",
    "setitem",
    "shard_tensor",
    "sparse_embedding",
]


def cpu_places(device_count: int | None = None) -> list[Place]:
    """Return places for `with_data_parallel`: by default as many as CPU_NUM says, or one."""
    if device_count is None:
        try:
            device_count = values.rank_count(os.environ.get("CPU_NUM") or "1")
        except ValueError as error:
            raise ValueError(f"CPU_NUM={os.environ['CPU_NUM']!r}: {error}") from None
    return [CPU] * device_count


def cuda_places(device_ids: Sequence[int] | None = None) -> list[Place]:
    """Return the places of the GPUs with these numbers, by default only the rank's own GPU."""
    if device_ids is None:
        return [devices.as_place("gpu")]
    return [Place("gpu", number) for number in device_ids]


def fc(
    x: Variable,
    size: int,
    num_flatten_dims: int = 1,
    weight_attr: Any = None,
    bias_attr: Any = None,
    activation: str | None = None,
) -> Any:
    """Apply a new Linear layer to `x`, after merging its axes from `num_flatten_dims` on.

    `activation` names a function of `nn.functional` to apply to the result.
    """
    if activation and activation not in nn.functional.__all__:
        raise ValueError(f"there is no activation {activation!r}")
    with program.static_guard():
        if x.ndim > num_flatten_dims + 1:
            x = flatten(x, num_flatten_dims)
        y = nn.Linear(x.shape[-1], size, weight_attr, bias_attr)(x)
    if activation:
        return getattr(nn.functional, activation)(y)
    return y


# Each function below appends a collective to the program. `ranks` lists the job's ranks that take
# part, which are by default all. No gradient passes through a collective.


def all_reduce(x: Variable, op: str = "sum", ranks: Sequence[int] = ()) -> Any:
    """Replace `x` on every rank by the reduction of all ranks' values."""
    return apply(collective.ALL_REDUCE, x, op=check_op(op), ranks=tuple(ranks))


def reduce(x: Variable, dst: int = 0, op: str = "sum", ranks: Sequence[int] = ()) -> Any:
    """Replace `x` on one rank by the reduction of all values. `dst` is a position in `ranks`."""
    return apply(collective.REDUCE, x, dst=dst, op=check_op(op), ranks=tuple(ranks))


def broadcast(x: Variable, src: int = 0, ranks: Sequence[int] = ()) -> Any:
    """Replace `x` on every rank by one rank's value. `src` is a position in `ranks`."""
    return apply(collective.BROADCAST, x, src=src, ranks=tuple(ranks))


def all_gather(x: Variable, ranks: Sequence[int] = ()) -> Any:
    """Return the ranks' values, joined along axis 0."""
    return apply(collective.ALL_GATHER, x, axis=0, ranks=tuple(ranks))
