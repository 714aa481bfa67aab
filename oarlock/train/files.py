"""Nested dictionaries of tensors, as safetensors files.

The metadata holds `oarlock_format`, a version; `tree`, the dictionaries as JSON, with
{"tensor": NAME} for each array; and `crc32`, of that text and then each array by name.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from oarlock import linux
from oarlock.errors import Error
from oarlock.graph import devices
from oarlock.graph.tensor import Tensor

VERSION = 1

Path = str | os.PathLike[str]


def save(obj: Any, path: Path) -> None:
    """Tensors, arrays, numbers, text and None, in dictionaries and lists. Whatever happens
    meanwhile, the path then holds either all of this or what it held before.
    """
    arrays: dict[str, Any] = {}
    tree = json.dumps(_encode(obj, "", arrays))
    metadata = {"oarlock_format": str(VERSION), "tree": tree, "crc32": _checksum(tree, arrays)}
    linux.replace_file(os.fspath(path), safetensors.numpy.save(arrays, metadata))


def load(path: Path, *, return_numpy: bool = False) -> Any:
    """Any other safetensors file gives a flat dictionary."""
    with open(path, "rb"):  # for the usual errors about a path
        pass
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError, ValueError) as error:
        raise _damaged(path, str(error)) from None

    def wrap(array: Any) -> Any:
        return array if return_numpy else Tensor(devices.current().hold(array))

    if not metadata.keys() & {"oarlock_format", "tree"}:
        return {name: wrap(array) for name, array in arrays.items()}
    version = metadata.get("oarlock_format", "")
    if version.isdecimal() and int(version) > VERSION:
        raise Error(f"{path} has format {version}, from a later release; upgrade oarlock")
    if version != str(VERSION) or metadata.get("crc32") != _checksum(
        metadata.get("tree", ""), arrays
    ):
        raise _damaged(path, "its checksum is wrong")
    return _decode(json.loads(metadata["tree"]), {name: wrap(a) for name, a in arrays.items()})


def _damaged(path: Path, reason: str) -> Error:
    return Error(f"{path} is damaged, or is no checkpoint ({reason}); restore it from a copy")


def _checksum(tree: str, arrays: Mapping[str, Any]) -> str:
    total = zlib.crc32(tree.encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name} {array.dtype} {list(array.shape)}".encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8), total)
    return str(total)


def _encode(value: Any, where: str, arrays: dict[str, Any]) -> Any:
    def inside(key: object, item: Any) -> Any:
        if not isinstance(key, str | int):
            raise TypeError(f"cannot save the key {key!r}; a key is text or an integer")
        return _encode(item, f"{where}/{key}" if where else str(key), arrays)

    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {"dict": [[key, inside(key, item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [inside(index, item) for index, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    array = value.array if isinstance(value, Tensor) else value
    with contextlib.suppress(AttributeError):
        if array.dtype.kind in "biuf" and hasattr(array, "strides"):
            name = where.encode(errors="replace").decode() or "tensor"
            while name in arrays or name == "__metadata__":
                name += "'"
            host = devices.to_host(array)
            arrays[name] = np.asarray(host, host.dtype.newbyteorder("="), order="C")
            return {"tensor": name}
    raise TypeError(
        f"cannot save the {type(value).__name__} at {where or 'the top'}; "
        "pass its state_dict(), or arrays and plain values"
    )


def _decode(tree: Any, arrays: Mapping[str, Any]) -> Any:
    if isinstance(tree, list):
        return [_decode(item, arrays) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "tensor" in tree:
        return arrays[tree["tensor"]]
    if "tuple" in tree:
        return tuple(_decode(tree["tuple"], arrays))
    return {key: _decode(item, arrays) for key, item in tree["dict"]}
