"""What a spawned rank runs."""

import contextlib
import linecache
import os
import pickle
import sys
from importlib.machinery import ModuleSpec
from types import CoroutineType, ModuleType
from typing import Any

from oarlock import linux
from oarlock.launcher.spawn import pickling

PAYLOAD_VARIABLE = "OARLOCK_PAYLOAD"
RETURNED, RAISED = "returned", "raised"


def run(payload: int, header: dict[str, Any]) -> None:
    rank, attempt = os.environ.get("RANK"), int(os.environ["OARLOCK_ATTEMPT"])
    slot = header["slots"][int(rank)] if rank else linux.anonymous_memory()  # a server's is unread
    for other in set(header["slots"].values()) - {slot}:
        os.close(other)
    for descriptor in payload, slot:
        os.set_inheritable(descriptor, False)
    sys.argv[:] = header["argv"]
    for name, lines in header["sources"].items():
        linecache.cache[name] = (0, None, lines, name)

    main = sys.modules["__main__"] = ModuleType("__main__")
    # multiprocessing starts a child by running the module that this names.
    main.__spec__ = ModuleSpec(f"{__package__}.child", None)
    os.environ[PAYLOAD_VARIABLE] = linux.reopen(payload, os.getpid())

    pid = os.getpid()
    definitions: list[Any] = []

    def deliver(kind: str, value: Any) -> None:
        if os.getpid() == pid:  # a child that the function forked may come this way too
            with open(linux.reopen(slot), "wb") as file:
                pickle.dump((attempt, kind), file)
                pickling.send_back(value, file, definitions)

    try:
        func, args, definitions = load(main)
        result = func(*args)
        if isinstance(result, CoroutineType):
            import asyncio

            result = asyncio.run(result)
        try:
            deliver(RETURNED, result)
        except Exception as error:
            culprit = pickling.find_unpicklable({"result": result})
            raise TypeError(f"{culprit} cannot be sent back ({error}); return plain data") from None
    except BaseException as error:
        if not isinstance(error, SystemExit):
            with contextlib.suppress(Exception):
                deliver(RAISED, pickling.describe_error(error, definitions))
        raise


def load(main: ModuleType) -> tuple[Any, Any, list[Any]]:
    with open(os.environ[PAYLOAD_VARIABLE], "rb") as file:
        file.seek(int.from_bytes(file.read(8), "big"), os.SEEK_CUR)
        return pickling.unship(file, main)
