"""Gives a rank's classes and functions to the processes that it starts through multiprocessing.

Unless such a child was forked, it looks them up by name in a __main__ of its own, and it cannot
import a notebook. So its __main__ is child.py, which calls `load` for each name that is missing.

The definitions of spawn() are all in its payload. Those of a pool change with every call, and may
refer to whole data sets, so the rank sends each one only when it is asked.
"""

import contextlib
import io
import os
import pickle
import select
import socket
import sys
import threading
from importlib.machinery import ModuleSpec
from types import CodeType, FunctionType, ModuleType
from typing import Any

from cloudpickle import cloudpickle

from oarlock import linux
from oarlock.launcher.spawn import descriptors, payloads, pickling

_VARIABLE = "OARLOCK_DEFINITIONS"  # It has the path of the payload, or the name of a socket.
_has_loaded_payload = False


def offer_payload(payload: int) -> None:
    """On a rank, have its children find the definitions in the payload with this descriptor."""
    # multiprocessing starts a child by running the module that this names.
    sys.modules["__main__"].__spec__ = ModuleSpec(f"{__package__}.child", None)
    os.environ[_VARIABLE] = linux.reopen(payload, os.getpid())


def offer_namespace() -> None:
    """From now on, have them ask the rank for what is in its __main__ instead."""
    name = os.environ[_VARIABLE] = f"oarlock-definitions-{os.urandom(12).hex()}"
    listener = socket.create_server(linux.fileless_address(name), family=socket.AF_UNIX)
    threading.Thread(target=_serve, args=[listener], name="oarlock-lender", daemon=True).start()


def load(name: str, main: ModuleType) -> None:
    """In a rank's child, put the definition of this name into `main`, if there is one."""
    global _has_loaded_payload
    source = os.environ[_VARIABLE]
    if not os.path.isabs(source):
        _fetch(source, name, vars(main))
    elif not _has_loaded_payload:
        _has_loaded_payload = True
        with payloads.open_work(source) as file:
            pickling.load_call(file, main, descriptors.NO_ATTEMPT)


def _serve(listener: socket.socket) -> None:
    while True:
        # Unlike `accept`, this waits in no Python frame, which `oarlock stacks` would show.
        select.select([listener], [], [])
        with contextlib.suppress(OSError), listener.accept()[0] as child:
            if linux.is_own_user(child):
                child.sendall(_pickle(child.recv(4096).decode()), socket.MSG_NOSIGNAL)


def _pickle(name: str) -> bytes:
    """Return the pickle of a definition, of None if there is none, or of why it cannot be sent."""
    definition = vars(sys.modules["__main__"]).get(name)
    try:
        return bytes(cloudpickle.dumps(definition if callable(definition) else None))
    except Exception as error:
        return pickle.dumps(f"{name} cannot be sent to a process that a rank has started ({error})")


def _fetch(source: str, name: str, variables: dict[str, Any]) -> None:
    with socket.socket(socket.AF_UNIX) as rank, rank.makefile("rb") as answer:
        rank.connect(linux.fileless_address(source))
        if not linux.is_own_user(rank):  # The rank has gone, and anyone may take its address.
            return
        rank.sendall(name.encode())
        data = answer.read()
    # A function brings the rank's values of its globals, but an initializer may have set them here.
    own_values = dict(variables)
    found = pickling.Unpickler(io.BytesIO(data), cloudpickle._make_function, _make_function).load()
    variables.update(own_values)
    if isinstance(found, str):
        raise AttributeError(found)
    if found is not None:
        variables[name] = found


def _make_function(code: CodeType, scope: dict[str, Any], *rest: Any) -> FunctionType:
    """Have the functions of __main__ share their globals, although they come one by one."""
    if scope.get("__name__") == "__main__":
        scope = vars(sys.modules["__main__"])
    function: FunctionType = cloudpickle._make_function(code, scope, *rest)
    return function
