"""This module provides Paddle's places and flags, and the older API of `paddle.fluid`.

A *place* is Paddle's word for a device. Most of the older functions only translate their arguments
for a function in `oarlock.train`.
"""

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

# Scripts can set Paddle's flags and read them back, but no flag has any effect.
_flags: dict[str, Any] = {}


def CPUPlace() -> Place:
    return CPU


def CUDAPlace(id: int) -> Place:
    return Place("gpu", id)


def is_compiled_with_cuda() -> bool:
    """Return whether this process should use GPUs, which is what scripts ask this to find out."""
    return cuda.is_wanted()


def is_compiled_with_custom_device(device_type: str) -> bool:
    """Return False, because oarlock has no kernels for Paddle's plug-in devices, such as "npu"."""
    return False


def device_count(kind: str) -> int:
    """Return how many devices of a kind, such as "gpu", are visible to this process."""
    return len(devices.find(KINDS[kind], os.environ, None).devices)


def set_flags(flags: Mapping[str, Any]) -> None:
    _flags.update(flags)


def get_flags(flags: str | Iterable[str]) -> dict[str, Any]:
    """Return the values of one flag or of several. A flag that was never set is None."""
    if isinstance(flags, str):
        flags = [flags]
    return {name: _flags.get(name) for name in flags}


class ExecutionStrategy:
    """This class accepts and ignores any attribute. In Paddle they tune its own executors."""


class BuildStrategy:
    """This class accepts and ignores any attribute, as `ExecutionStrategy` does."""


def _fc(
    input: Any,
    size: int,
    num_flatten_dims: int = 1,
    param_attr: Any = None,
    bias_attr: Any = None,
    act: str | None = None,
) -> Any:
    """This is `static.fc`, with the argument names of `fluid.layers.fc`."""
    return train.static.fc(input, size, num_flatten_dims, param_attr, bias_attr, act)


def embedding(
    input: Any,
    size: Sequence[int],
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: int | None = None,
    param_attr: Any = None,
) -> Any:
    """Add a table of `size[0]` rows and `size[1]` columns to the program, and look up `input`."""
    sparse = is_sparse or is_distributed
    with program.static_guard():
        layer = train.nn.Embedding(
            size[0], size[1], padding_idx, sparse=sparse, weight_attr=param_attr
        )
        return layer(input)


def sparse_embedding(
    *arguments: Any, entry: object = None, table_class: str = "", slot: object = None, **rest: Any
) -> Any:
    """This is `static.sparse_embedding`, with three more of Paddle's arguments.

    `table_class` and `slot` are ignored, because they only choose among Paddle's own ways to store
    a table. `entry` is refused, because it would change which ids are stored.
    """
    if entry is not None:
        raise TypeError("oarlock stores every id that is trained; drop entry")
    return train.static.sparse_embedding(*arguments, **rest)


def data(name: str, shape: Any, dtype: Any = "float32", lod_level: int = 0) -> Any:
    """Declare an input. A `lod_level` asks for sequences of varying length, and is refused."""
    if lod_level:
        raise ValueError("oarlock has no LoD tensors; pad the ids, and give a padding_idx")
    return train.static.data(name, shape, dtype)


def _old_embedding(input: Any, *arguments: Any, **options: Any) -> Any:
    """This is `fluid.layers.embedding`, which takes ids of shape [N, 1] as if they were [N]."""
    if len(input.shape) > 1 and input.shape[-1] == 1:
        input = input.squeeze(-1)
    return embedding(input, *arguments, **options)


def _reduce(function: Any, input: Any, dim: Any = None, keep_dim: bool = False) -> Any:
    """Apply a reduction as `fluid.layers` does, where a single number has the shape [1]."""
    result = function(input, dim, keepdim=keep_dim)
    if result.ndim == 0:
        return result.unsqueeze(0)
    return result


# These names go into `paddle.fluid.layers`.
LAYERS = {
    "embedding": _old_embedding,
    "fc": _fc,
    "mean": partial(_reduce, train.mean),
    "reduce_mean": partial(_reduce, train.mean),
    "reduce_sum": partial(_reduce, train.sum),
}
# These names go into `paddle.fluid.core`.
CORE = {
    "globals": lambda: _flags,
    "get_cuda_device_count": partial(device_count, "gpu"),
    "get_mlu_device_count": partial(device_count, "mlu"),
    "get_npu_device_count": partial(device_count, "npu"),
    "get_xpu_device_count": partial(device_count, "xpu"),
}
