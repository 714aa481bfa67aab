"""Saves nested dictionaries and lists of tensors as safetensors files.

Each array is stored under its path, such as "model/weight". The file's metadata has three keys:

    oarlock_format   the format's version
    tree             the structure and the plain values, as JSON
    crc32            a checksum of that text, and then of each array in the order of their names

For {"model": {"weight": array}, "size": (2, 3)}, the tree is

    {"dict": [["model", {"dict": [["weight", {"tensor": "model/weight"}]]}],
              ["size", {"tuple": [2, 3]}]]}
"""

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
from oarlock.graph.tensor import Tensor, as_array

VERSION = 1

Path = str | os.PathLike[str]


def save(obj: Any, path: Path) -> None:
    """Save tensors, arrays, numbers, text and None, nested in dictionaries, lists and tuples.

    The save is atomic: whatever happens, the path holds either all of `obj` or what it held before.
    """
    arrays: dict[str, Any] = {}
    tree = json.dumps(_encode(obj, "", arrays))
    metadata = {"oarlock_format": str(VERSION), "tree": tree, "crc32": _checksum(tree, arrays)}
    linux.replace_file(os.fspath(path), safetensors.numpy.save(arrays, metadata))


def load(path: Path, *, return_numpy: bool = False) -> Any:
    """Return what `save` was given, with its arrays as tensors unless `return_numpy` is true.

    A safetensors file from another program gives a flat dictionary.
    """
    metadata, arrays = _read(path)
    is_ours = "oarlock_format" in metadata or "tree" in metadata
    if is_ours:
        _check(path, metadata, arrays)
    if not return_numpy:
        arrays = {name: Tensor(devices.current().hold(array)) for name, array in arrays.items()}
    if is_ours:
        return _decode(json.loads(metadata["tree"]), arrays)
    return arrays


def _read(path: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """Return a safetensors file's metadata and its arrays."""
    with open(path, "rb"):  # This raises Python's usual errors if the path cannot be read.
        pass
    try:
        with safetensors.safe_open(path, "np") as file:
            names = file.keys()
            return file.metadata() or {}, {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, TypeError, ValueError) as error:
        raise _damaged(path, str(error)) from None


def _check(path: Path, metadata: Mapping[str, str], arrays: Mapping[str, Any]) -> None:
    """Raise an error if the file has another version, or does not match its checksum."""
    version = metadata.get("oarlock_format", "")
    if version.isdecimal() and int(version) > VERSION:
        raise Error(f"{path} has format {version}, from a later release; upgrade oarlock")
    checksum = _checksum(metadata.get("tree", ""), arrays)
    if version != str(VERSION) or metadata.get("crc32") != checksum:
        raise _damaged(path, "its checksum is wrong")


def _damaged(path: Path, reason: str) -> Error:
    return Error(f"{path} is damaged, or is no checkpoint ({reason}); restore it from a copy")


def _checksum(tree: str, arrays: Mapping[str, Any]) -> str:
    total = zlib.crc32(tree.encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name} {array.dtype} {list(array.shape)}".encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8), total)
    return str(total)


def _encode(value: Any, where: str, arrays: dict[str, Any]) -> Any:
    """Return the tree for the value at the path `where`, and add the value's arrays to `arrays`."""

    def encode_item(key: object, item: Any) -> Any:
        if not isinstance(key, str | int):
            raise TypeError(f"cannot save the key {key!r}; a key is text or an integer")
        if where:
            return _encode(item, f"{where}/{key}", arrays)
        return _encode(item, str(key), arrays)

    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {"dict": [[key, encode_item(key, item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [encode_item(index, item) for index, item in enumerate(value)]
        if isinstance(value, tuple):
            return {"tuple": items}
        return items
    array = as_array(value)
    if not devices.is_array(array) or array.dtype.kind not in "biuf":
        raise TypeError(
            f"cannot save the {type(value).__name__} at {where or 'the top'}; "
            "pass its state_dict(), or arrays and plain values"
        )
    name = _unused_name(where, arrays)
    host = devices.to_host(array)
    arrays[name] = np.asarray(host, host.dtype.newbyteorder("="), order="C")
    return {"tensor": name}


def _unused_name(where: str, arrays: Mapping[str, Any]) -> str:
    """Return a name for the array at this path that safetensors accepts, and that is not taken."""
    name = where.encode(errors="replace").decode() or "tensor"
    while name in arrays or name == "__metadata__":
        name += "'"
    return name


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
