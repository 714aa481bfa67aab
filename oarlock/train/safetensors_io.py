"""Calls the safetensors library, and says truly why a file cannot be read or made.

The library raises the same error for a damaged file as for a sound one that it cannot handle, and
it ends the process when it runs out of memory. So both cases are looked for before it is called.
"""

import contextlib
import json
import os
import re
import shutil
import stat
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from oarlock import linux
from oarlock.errors import Error
from oarlock.kernels.arrays import dtypes

HEADER_LIMIT = 100_000_000  # safetensors reads no header of more bytes than this.
_LENGTH_FIELD = 8  # A file begins with the length of its header, in this many bytes.
_DTYPES = {"BOOL", "BF16", "F16", "F32", "F64", "C64"}
_DTYPES |= {f"{kind}{bits}" for kind in "IU" for bits in (8, 16, 32, 64)}
_OTHER_FORMATS = {
    b"PK\3\4": "a zip archive, as torch.save and numpy.savez write",
    b"\x93NUMPY": "a file from numpy.save",
    b"version https://git-lfs": "a Git LFS pointer to a file that has not been fetched",
    b'{"base_code"': "a program of Paddle's",
}
# Paddle's binary tensors begin with two versions and a count, all 0, and a protobuf's length.
_PADDLE_BINARY = re.compile(rb"\0{16}[^\0]\0{3}\x08")


class Header(NamedTuple):
    metadata: dict[str, str]
    dtypes: dict[str, str]  # by the array's name, as safetensors spells them


def serialize(arrays: dict[str, Any], metadata: dict[str, str]) -> bytes | None:
    """Return the bytes of a file, or None if its header would be too long."""
    text_size = sum(map(len, metadata.values()))
    if text_size > HEADER_LIMIT:
        return None
    size = sum(array.nbytes for array in arrays.values()) + 3 * text_size
    _check_memory([size, size], "save")  # The library builds the file, and then copies it.
    try:
        data = safetensors.numpy.save(arrays, metadata)
    except safetensors.SafetensorError as error:
        if "too large" not in str(error):
            raise
        return None
    if int.from_bytes(data[:_LENGTH_FIELD], "little") > HEADER_LIMIT:
        return None
    return data


@contextlib.contextmanager
def opened(path: str) -> Iterator[BinaryIO]:
    """Open a file for the functions below. They need to seek, so a pipe is read into memory."""
    with open(path, "rb") as file:
        mode = os.fstat(file.fileno()).st_mode
        if stat.S_ISREG(mode):
            yield file
        elif stat.S_ISFIFO(mode):
            with open(linux.anonymous_memory(), "w+b") as copy:
                shutil.copyfileobj(file, copy)
                copy.seek(0)
                yield copy
        else:
            raise Error(f"{path} is a device, from which nothing can be loaded")


def is_pickle(file: BinaryIO) -> bool:
    """Say whether the file begins as a pickle does, and not as a safetensors file."""
    start = file.read(_LENGTH_FIELD + 1)
    file.seek(0)
    # The length of a header can begin with the same two bytes as a pickle.
    length = int.from_bytes(start[:_LENGTH_FIELD], "little")
    if length <= HEADER_LIMIT and start[_LENGTH_FIELD:] == b"{":
        return False
    return start[:2] in (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")


def read_header(file: BinaryIO, path: str) -> Header:
    start = file.read(32)
    if not start:
        raise damaged(path, "it is empty")
    if _PADDLE_BINARY.match(start):
        raise Error(
            f"{path} is in Paddle's binary format, which oarlock does not read; load it in Paddle, "
            "and save it again with paddle.save, without use_binary_format"
        )
    length = int.from_bytes(start[:_LENGTH_FIELD], "little")
    if length > HEADER_LIMIT:
        for magic, kind in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise Error(f"{path} is {kind}; oarlock loads only safetensors and Paddle's files")
    if length > min(HEADER_LIMIT, os.fstat(file.fileno()).st_size):
        raise damaged(path, "it has no whole header")
    file.seek(_LENGTH_FIELD)
    try:
        entries = json.loads(file.read(length))
        metadata = entries.pop("__metadata__", None) or {}
        return Header(
            {key: str(value) for key, value in metadata.items()},
            {name: str(entry["dtype"]) for name, entry in entries.items()},
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        # The header may hold any JSON at all, so reading it can fail in each of these ways.
        raise damaged(path, "its header is invalid") from None


def unsupported_dtypes(header: Header) -> Mapping[str, str]:
    """Return the dtypes that tensors cannot hold, by the array's name."""
    return {name: dtype for name, dtype in header.dtypes.items() if dtype not in _DTYPES}


def read_arrays(file: BinaryIO, path: str, header: Header) -> dict[str, Any]:
    if "BF16" in header.dtypes.values():
        dtypes.bfloat16()  # NumPy knows this dtype only once its package has been imported.
    # Another file may have been renamed to `path` meanwhile, so the open one is named if it can be.
    source = linux.reopen(file.fileno())
    if not os.path.exists(source):
        source = path
    with open(source, "rb"):  # The library would call any failure to open it a missing file.
        pass
    try:
        with safetensors.safe_open(source, "np") as reader:
            _check_memory([os.fstat(file.fileno()).st_size], f"load {path}")
            return {name: reader.get_tensor(name) for name in sorted(header.dtypes)}
    except (safetensors.SafetensorError, ValueError) as error:
        raise damaged(path, str(error)) from None


def damaged(path: str, reason: str) -> Error:
    return Error(f"{path} is damaged, or is no checkpoint ({reason}); restore it from a copy")


def _check_memory(sizes: list[int], purpose: str) -> None:
    """Raise MemoryError unless blocks of these sizes can be had. No page of them is touched."""
    try:
        [np.empty(size, np.uint8) for size in sizes]
    except MemoryError:
        needed = f"{sum(sizes) / 2**20:.0f} MiB"
        raise MemoryError(
            f"there is too little memory to {purpose}, which takes {needed}"
        ) from None
