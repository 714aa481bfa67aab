"""Lends a rank's classes and functions to the processes that it starts through multiprocessing.

Unless such a process was forked, it looks them up in a __main__ of its own, which is child.py.
"""

import contextlib
import os
import pickle
import socket
import sys
from importlib.machinery import ModuleSpec
from typing import Any

import cloudpickle

from oarlock.kernels.peers.listener import PeerListener
from oarlock.pool import variables
from oarlock.pool.connection import CALLER, Connection, Invitation, connect

_VARIABLE = "OARLOCK_DEFINITIONS"


def lend() -> None:
    """On a rank, begin to answer `fetch`."""
    token = os.urandom(32)
    listener = PeerListener(token, CALLER, _answer)
    listener.start()
    os.environ[_VARIABLE] = f"{token.hex()} {listener.address.encode().hex()}"
    sys.modules["__main__"].__spec__ = ModuleSpec(f"{__package__}.child", None)


def fetch(name: str) -> Any:
    """In a rank's child, return a copy of a definition. Raises AttributeError if there is none."""
    token, address = map(bytes.fromhex, os.environ[_VARIABLE].split())
    with contextlib.closing(
        Connection(connect(Invitation(token, address.decode(), 0), 0), str)
    ) as rank:
        rank.send(name)
        problem, frames = rank.receive()
    if problem:
        raise AttributeError(problem)
    return pickle.loads(frames[0])


def _answer(_: int, connected: socket.socket) -> None:
    with contextlib.closing(Connection(connected, str)) as child, contextlib.suppress(EOFError):
        name = child.receive()[0]
        definition = variables.namespace().get(name)
        if not callable(definition):
            child.send(f"module '__main__' has no attribute {name!r}")
            return
        try:
            child.send("", [cloudpickle.dumps(definition)])
        except Exception as error:
            child.send(f"{name} cannot be sent to a process that the rank has started ({error})")
