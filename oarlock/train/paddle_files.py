"""Lays values out as Paddle's .pdparams and .pdopt files do, and finds them there again.

Such a file is a pickle, in one of two layouts. A flat dictionary of tensors has bare arrays, and
one more key, which lists the tensors' names. In any other value, a tensor is a pair (name, array).

Neither layout has a checksum, tells a tensor from such a pair, or has room for all of an
optimizer's state. So oarlock appends a second pickle, the *record*, with the metadata and the
arrays that files.py describes. It shares the arrays of the first. Paddle never reads that far, and
oarlock loads from the record if there is one.
"""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import numpy as np

from oarlock.graph.tensor import Tensor
from oarlock.kernels.arrays.dtypes import bfloat16, is_bfloat16
from oarlock.train import pickles
from oarlock.train.paddle_optimizers import OptimizerState, is_own_state, paddle_name
from oarlock.train.safetensors_io import Header, damaged

_NAME_TABLE = "StructuredToParameterName@@"
# In protocols 2 and 3, Paddle cuts an array of 1 GiB or more into slices, which this key lists.
_SLICE_TABLE = "UnpackBigParamInfor@@"

Record = tuple[Header, dict[str, Any]]


def serialize(
    obj: Any, on_host: Any, metadata: dict[str, str], arrays: dict[str, Any], protocol: int
) -> bytes:
    """Return the bytes of a file. `on_host` is `obj` again, with the `arrays` for its tensors."""
    value = _with_pairs(obj, on_host)
    if _is_state_dict(value):
        names = {key: item[0] for key, item in value.items() if _is_pair(item)}
        value |= {key: value[key][1] for key in names}
        value[_NAME_TABLE] = names
    record = {
        "metadata": metadata,
        "arrays": arrays,
        "bfloat16": [name for name, array in arrays.items() if is_bfloat16(array.dtype)],
    }
    return pickles.serialize([value, record], protocol)


def _with_pairs(obj: Any, on_host: Any) -> Any:
    """Return `on_host`, with each tensor as a pair, and each optimizer's state as Paddle has it."""
    if isinstance(obj, Tensor):
        return paddle_name(obj), on_host
    if isinstance(obj, OptimizerState):
        # If the script has taken items out or replaced them, it is saved as any dictionary is.
        with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
            return obj.to_paddle(on_host)
    if isinstance(obj, Mapping):
        if is_own_state(obj):
            warnings.warn(
                "Paddle cannot resume from an optimizer's state that was copied or changed; "
                "save the result of optimizer.state_dict() itself",
                stacklevel=1,
            )
        return dict(zip(on_host, map(_with_pairs, obj.values(), on_host.values()), strict=True))
    if isinstance(obj, list | tuple):
        return type(on_host)(map(_with_pairs, obj, on_host))
    return on_host


def _is_state_dict(value: Any) -> bool:
    """Say whether a value is a dictionary of tensors, and of dictionaries that have none."""
    return isinstance(value, dict) and all(
        _is_pair(item) or (isinstance(item, dict) and not _has_pair(item))
        for item in value.values()
    )


def _is_pair(value: Any) -> bool:
    if not isinstance(value, tuple) or len(value) != 2:
        return False
    return isinstance(value[0], str) and isinstance(value[1], np.ndarray)


def _has_pair(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return _is_pair(value) or (isinstance(value, list | tuple) and any(map(_has_pair, value)))


def read(file: BinaryIO, path: str) -> tuple[Any, Record | None]:
    """Return the value that Paddle would find in a file, and the record if oarlock wrote it."""
    value, *rest = pickles.read(file, path)
    if not rest:
        return value, None
    try:
        (record,) = rest
        metadata = {
            key: str(record["metadata"][key]) for key in ("oarlock_format", "tree", "crc32")
        }
        arrays = {str(name): np.asarray(array) for name, array in record["arrays"].items()}
        for name in record["bfloat16"]:
            arrays[name] = arrays[name].view(bfloat16())
    except (LookupError, TypeError, ValueError, AttributeError):
        raise damaged(path, "an unknown pickle follows its first") from None
    return value, (Header(metadata, {}), arrays)


def as_paddle_loads(value: Any, convert: Callable[[Any], Any], path: str) -> Any:
    """Return the value of a file from Paddle, with `convert` applied to each tensor's array."""

    def tensor(array: Any) -> Any:
        if array.dtype == np.uint16:  # NumPy has no bfloat16, so Paddle stores its bits.
            array = array.view(bfloat16())
        return convert(array)

    try:
        if isinstance(value, dict):
            _join_slices(value)
            if _NAME_TABLE in value:
                for key in value.pop(_NAME_TABLE):
                    if isinstance(value[key], np.ndarray):
                        value[key] = tensor(value[key])
                return value
        if _has_pair(value):  # Any bare arrays were then arrays when they were saved.
            return _replace(value, _is_pair, lambda pair: tensor(pair[1]))
        return _replace(value, lambda item: isinstance(item, np.ndarray), tensor)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        raise damaged(path, "its tables do not fit its arrays") from None


def _join_slices(state: dict[Any, Any]) -> None:
    for key, entry in state.pop(_SLICE_TABLE, {}).items():
        slices = [state.pop(name) for name in entry["slices"]]
        state[key] = np.concatenate(slices).reshape(entry["OriginShape"])


def _replace(value: Any, is_wanted: Callable[[Any], bool], new: Callable[[Any], Any]) -> Any:
    """Return a copy of nested containers, with `new(item)` in place of each wanted item."""
    if is_wanted(value):
        return new(value)
    if isinstance(value, dict):
        return type(value)((key, _replace(item, is_wanted, new)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return type(value)(_replace(item, is_wanted, new) for item in value)
    return value
