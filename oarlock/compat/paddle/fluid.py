"""Paddle's places, switches and older spellings."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from oarlock import train
from oarlock.env import devices
from oarlock.env.kinds import KINDS
from oarlock.graph import program
from oarlock.graph.devices import CPU, Place
from oarlock.kernels.backends.nccl import cuda

_flags: dict[str, Any] = {}  # none has any effect


def CPUPlace() -> Place:
    return CPU


def CUDAPlace(id: int) -> Place:
    return Place("gpu", id)


def is_compiled_with_cuda() -> bool:
    return cuda.is_wanted()


def device_count(kind: str) -> int:
    return len(devices.find(KINDS[kind], os.environ, None).devices)


def set_flags(flags: Mapping[str, Any]) -> None:
    _flags.update(flags)


def get_flags(flags: str | Iterable[str]) -> dict[str, Any]:
    return {name: _flags.get(name) for name in ([flags] if isinstance(flags, str) else flags)}


class ExecutionStrategy:
    """It takes any attribute, to no effect: they choose among Paddle's own executors."""


class BuildStrategy:
    """Likewise."""


def _fc(
    input: Any,
    size: int,
    num_flatten_dims: int = 1,
    param_attr: Any = None,
    bias_attr: Any = None,
    act: str | None = None,
) -> Any:
    return train.static.fc(input, size, num_flatten_dims, param_attr, bias_attr, act)


def embedding(
    input: Any,
    size: Sequence[int],
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: int | None = None,
    param_attr: Any = None,
) -> Any:
    sparse = is_sparse or is_distributed
    with program.static_guard():
        layer = train.nn.Embedding(
            size[0], size[1], padding_idx, sparse=sparse, weight_attr=param_attr
        )
        return layer(input)


def sparse_embedding(
    *arguments: Any, entry: object = None, table_class: str = "", slot: object = None, **rest: Any
) -> Any:
    """The class and the slot only choose among Paddle's own ways to store a table."""
    if entry is not None:
        raise TypeError("oarlock stores every id that is trained; drop entry")
    return train.static.sparse_embedding(*arguments, **rest)


def data(name: str, shape: Any, dtype: Any = "float32", lod_level: int = 0) -> Any:
    if lod_level:
        raise ValueError("oarlock has no LoD tensors; pad the ids, and give a padding_idx")
    return train.static.data(name, shape, dtype)


def _old_embedding(input: Any, *arguments: Any, **options: Any) -> Any:
    return embedding(
        input.squeeze(-1) if input.shape[1:][-1:] == [1] else input, *arguments, **options
    )


def _reduce(function: Any, input: Any, dim: Any = None, keep_dim: bool = False) -> Any:
    result = function(input, dim, keepdim=keep_dim)
    return result if result.ndim else result.unsqueeze(0)


LAYERS = {
    "embedding": _old_embedding,
    "fc": _fc,
    "mean": partial(_reduce, train.mean),
    "reduce_mean": partial(_reduce, train.mean),
    "reduce_sum": partial(_reduce, train.sum),
}
CORE = {
    "globals": lambda: _flags,
    "get_cuda_device_count": partial(device_count, "gpu"),
    **{f"get_{kind}_device_count": partial(device_count, kind) for kind in ("mlu", "npu", "xpu")},
}
