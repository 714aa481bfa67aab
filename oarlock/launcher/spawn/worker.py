"""What a spawned rank runs."""

import contextlib
import os
import pickle
import sys
from types import CoroutineType, ModuleType
from typing import Any

from oarlock import limits, linux
from oarlock.launcher.description import Caller, register_sources
from oarlock.launcher.notebook import rank as notebook
from oarlock.launcher.spawn import definitions, payloads, pickling

# A result file begins with the attempt that wrote it, and with which of these two it holds.
RETURNED, RAISED = "returned", "raised"


def run(payload: int, caller: Caller) -> None:
    """Call the function in the payload, and write what it returns or raises to the result file."""
    attempt = int(os.environ["OARLOCK_ATTEMPT"])
    if os.environ.get("RANK"):
        result_file = caller.result_files[int(os.environ["RANK"])]
    else:  # This is a parameter server, whose result nobody reads.
        result_file = linux.anonymous_memory()
    for other in set(caller.result_files.values()) - {result_file}:
        os.close(other)
    for descriptor in payload, result_file:
        os.set_inheritable(descriptor, False)
    sys.argv[:] = caller.argv
    register_sources(caller.sources)

    main = sys.modules["__main__"] = ModuleType("__main__")
    definitions.offer_payload(payload)

    pid = os.getpid()
    originals: list[Any] = []

    def write_result(kind: str, value: Any) -> None:
        if os.getpid() == pid:  # A child that the function has forked may come this way too.
            with open(linux.reopen(result_file), "wb") as file:
                # A rank in `recover` may have gone on into a later attempt.
                pickle.dump((int(os.environ.get("OARLOCK_ATTEMPT", attempt)), kind), file)
                pickling.send_back(value, file, originals)

    try:
        with payloads.open_work(linux.reopen(payload)) as file:
            call, originals, has_locks = pickling.load_call(file, main, attempt)
        if has_locks and attempt < int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
            from oarlock.launcher.spawn import unwinding  # Few ranks need what this imports.

            unwinding.exit_on_sigterm()
        result = run_call(call)
        try:
            write_result(RETURNED, result)
        except Exception as error:
            if cause := limits.explain(error):
                raise cause.within("the result cannot be sent back") from None
            if message := pickling.explain_result(result, originals):
                raise TypeError(message) from None
            raise
    except BaseException as error:
        if not isinstance(error, SystemExit):
            with contextlib.suppress(Exception):
                write_result(RAISED, pickling.describe_error(error, originals))
        raise


def run_call(call: pickling.Call) -> Any:
    """Return the result of the user's function, or that of its coroutine. Pools use this too."""
    with notebook.cell():
        result = call.func(*call.args, **call.kwargs)
        if isinstance(result, CoroutineType):
            import asyncio

            result = asyncio.run(result)
    return result
