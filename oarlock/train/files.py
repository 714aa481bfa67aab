"""Saves nested dictionaries and lists of tensors as safetensors files.

Each array is stored under its path, such as "model/weight". The file's metadata has three keys:

    oarlock_format   the format's version
    tree             the structure and the plain values, as JSON
    crc32            a checksum of that text, and then of each array in the order of their names

For {"model": {"weight": array}, "size": (2, 3)}, the tree is

    {"dict": [["model", {"dict": [["weight", {"tensor": "model/weight"}]]}],
              ["size", {"tuple": [2, 3]}]]}

That is format 1, which is written whenever it fits. But safetensors limits the size of the
metadata. In format 2 the JSON is therefore stored as an array of bytes, and `tree` is its name.

A file with one of Paddle's suffixes is a pickle instead. paddle_files.py explains how it holds the
same metadata and arrays.
"""

import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from oarlock import writing
from oarlock.errors import Error
from oarlock.graph import devices
from oarlock.graph.tensor import Tensor, as_array
from oarlock.kernels.arrays.dtypes import is_bfloat16
from oarlock.train import safetensors_io
from oarlock.train.safetensors_io import Header, damaged

VERSION = 2  # This is the latest format.
_PADDLE_SUFFIXES = (".pdparams", ".pdopt")

Path = str | os.PathLike[str]


def save(obj: Any, path: Path, protocol: int = 4) -> None:
    """Save tensors, arrays, numbers, text and None, nested in dictionaries, lists and tuples.

    A name that ends in .pdparams or .pdopt gets a file that Paddle reads, in this `protocol` of
    pickle. If the save fails, the path holds what it held before. A file that is there already
    keeps its links, owner and permissions.
    """
    if protocol not in (2, 3, 4):
        raise ValueError(f"protocol must be 2, 3 or 4, not {protocol!r}")
    path = os.fsdecode(path)
    if not path.endswith(_PADDLE_SUFFIXES):
        save_safetensors(obj, path)
        return
    from oarlock.train import paddle_files

    tree, arrays = _flatten(obj, kinds="biufc")
    on_host = _decode(json.loads(tree), arrays)
    data = paddle_files.serialize(obj, on_host, _metadata(1, tree, arrays), arrays, protocol)
    writing.write_file(path, data)


def save_safetensors(obj: Any, path: Path) -> None:
    """Work like `save`, but write oarlock's own format under any name."""
    writing.write_file(os.fsdecode(path), _serialize(obj))


def load(path: Path, *, return_numpy: bool = False) -> Any:
    """Return what `save` was given, with its arrays as tensors unless `return_numpy` is true.

    A file from Paddle gives what it gives in Paddle. A safetensors file from another program gives
    a flat dictionary. The file's content decides which it is, and no code from it is run.
    """
    path = os.fsdecode(path)

    def convert(array: Any) -> Any:
        if return_numpy:
            return array
        return Tensor(devices.current().hold(array))

    with safetensors_io.opened(path) as file:
        if safetensors_io.is_pickle(file):
            from oarlock.train import paddle_files

            value, record = paddle_files.read(file, path)
            if record is None:
                return paddle_files.as_paddle_loads(value, convert, path)
            header, arrays = record
            version = _check_header(path, header)
        else:
            header = safetensors_io.read_header(file, path)
            version = _check_header(path, header)
            arrays = safetensors_io.read_arrays(file, path, header)
    tree = header.metadata.get("tree", "")
    if version is not None and header.metadata.get("crc32") != _checksum(tree, arrays):
        raise damaged(path, "its checksum is wrong")
    if version == 2:
        if tree not in arrays:
            raise damaged(path, "it lacks its tree")
        tree = str(arrays.pop(tree), "ascii")
    arrays = {name: convert(array) for name, array in arrays.items()}
    if version is None:
        return arrays
    return _decode(json.loads(tree), arrays)


def _flatten(obj: Any, kinds: str = "biuf") -> tuple[str, dict[str, Any]]:
    """Return a value's tree, and its arrays by name. Their dtypes must be of NumPy's `kinds`."""
    arrays: dict[str, Any] = {}
    try:
        return json.dumps(_encode(obj, "", arrays, kinds)), arrays
    except RecursionError:
        raise ValueError("cannot save a value that contains itself, or is nested so deep") from None


def _serialize(obj: Any) -> bytes:
    tree, arrays = _flatten(obj)
    data = safetensors_io.serialize(arrays, _metadata(1, tree, arrays))
    if data is None:
        name = _unused_name("__tree__", arrays)
        with_tree = arrays | {name: np.frombuffer(tree.encode(), np.uint8)}
        data = safetensors_io.serialize(with_tree, _metadata(2, name, with_tree))
    if data is None:
        raise ValueError(
            f"cannot save {len(arrays):,} arrays in one file, because their names and shapes take "
            f"more than {safetensors_io.HEADER_LIMIT // 10**6} MB; stack them into fewer arrays"
        )
    return data


def _metadata(version: int, tree: str, arrays: dict[str, Any]) -> dict[str, str]:
    return {"oarlock_format": str(version), "tree": tree, "crc32": _checksum(tree, arrays)}


def _check_header(path: str, header: Header) -> int | None:
    """Check that the file can be loaded. Return its format, or None if it is another program's."""
    metadata = header.metadata
    unsupported = safetensors_io.unsupported_dtypes(header)
    # A file of ours in which one key is damaged must not pass for another program's.
    if "oarlock_format" not in metadata and not {"tree", "crc32"} <= metadata.keys():
        if unsupported:
            name, dtype = min(unsupported.items())
            raise Error(
                f"{path} has {name!r} as {dtype}, which oarlock's tensors cannot hold; "
                "convert it with the program that wrote it"
            )
        return None
    version = metadata.get("oarlock_format", "")[:20]
    if version.isdecimal() and int(version) > VERSION:
        raise Error(f"{path} has format {version}, from a later release; upgrade oarlock")
    if version not in ("1", "2") or unsupported:
        raise damaged(path, "its header is invalid")
    return int(version)


def _checksum(tree: str, arrays: Mapping[str, Any]) -> str:
    total = zlib.crc32(tree.encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name} {array.dtype} {list(array.shape)}".encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8), total)
    return str(total)


def _encode(value: Any, where: str, arrays: dict[str, Any], kinds: str) -> Any:
    """Return the tree for the value at the path `where`, and add the value's arrays to `arrays`."""

    def encode_item(key: object, item: Any) -> Any:
        if not isinstance(key, str | int):
            raise TypeError(f"cannot save the key {key!r}; a key is text or an integer")
        if where:
            return _encode(item, f"{where}/{key}", arrays, kinds)
        return _encode(item, str(key), arrays, kinds)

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
    if not devices.is_array(array):
        raise TypeError(
            f"cannot save the {type(value).__name__} at {where or 'the top'}; "
            "pass its state_dict(), or arrays and plain values"
        )
    is_plain_number = array.dtype.kind in kinds and array.dtype.char not in "gG"  # no long doubles
    if not is_plain_number and not is_bfloat16(array.dtype):
        raise TypeError(
            f"cannot save the array of {array.dtype} at {where or 'the top'}; "
            "convert it with astype"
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
