"""The payload: an anonymous file in memory, in which the keeper and the ranks find their work.

It holds the length of a header, the header, and then the pickled function with its arguments. The
header is a marshalled dict, so that entry.py can read it before oarlock is importable. It has the
job's `flags`, and the fields of a Caller.
"""

import marshal
import os
from collections.abc import Iterable
from typing import IO, Any

from oarlock import linux
from oarlock.launcher.description import Caller


def write(flags: list[tuple[str, str]], caller: Caller, work: Iterable[Any]) -> int:
    """Make a payload, and return its descriptor. `work` may hold any buffers."""
    header = marshal.dumps({"flags": flags, **caller._asdict()})
    descriptor = linux.anonymous_memory()
    try:
        with open(descriptor, "wb", closefd=False) as file:
            file.writelines([len(header).to_bytes(8, "big"), header, *work])
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def open_work(path: str) -> IO[bytes]:
    """Open a payload for reading, at the first byte after its header."""
    file = open(path, "rb")  # noqa: SIM115, because the caller closes it.
    file.seek(int.from_bytes(file.read(8), "big"), os.SEEK_CUR)
    return file


def caller_in(header: dict[str, Any]) -> Caller:
    return Caller(*(header[name] for name in Caller._fields))


def copy_to_this_host(payload: bytes, ranks: Iterable[int]) -> tuple[int, Caller]:
    """Rebuild a payload that came from another host, with result files for this host's ranks."""
    header_end = 8 + int.from_bytes(payload[:8], "big")
    header = marshal.loads(payload[8:header_end])
    result_files = {rank: linux.anonymous_memory() for rank in ranks}
    caller = caller_in(header)._replace(channel=None, result_files=result_files)
    descriptor = write(header["flags"], caller, [memoryview(payload)[header_end:]])
    for each in descriptor, *result_files.values():
        os.set_inheritable(each, True)
    return descriptor, caller
