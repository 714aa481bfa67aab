"""The template's own side: import, then fork a rank whenever the agent asks.

The bootstrap calls this before Python has looked at the script. So a new rank only has to return,
and the interpreter runs the script, and later exits, exactly as it always does.
"""

import atexit
import contextlib
import gc
import importlib
import io
import marshal
import os
import socket
import sys
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from oarlock.launcher.preload.audit import Audit, script_before_import

MAX_MESSAGE = 1 << 20
_NO_COLLECTIONS = 1 << 30

_frozen_files: weakref.WeakSet[io.IOBase] = weakref.WeakSet()  # which the collector no longer lists
_restart_can_follow = False  # In a rank, this is True if the job has a restart left.


def serve(descriptor: int, exit_code: Callable[[], int]) -> str:
    """Returns only in a rank, with the address for its bootstrap.

    `exit_code` will tell how that rank's script has ended.
    """
    global _restart_can_follow
    atexit.register(_after_exit_hooks, exit_code)  # the first to register is the last to run
    with socket.socket(fileno=descriptor) as agent:
        agent.set_inheritable(False)
        audit, usual = _preload(agent)
        while True:
            message, descriptors, _, _ = socket.recv_fds(agent, MAX_MESSAGE, 4)
            if not message:
                os._exit(0)
            if _fork_orphan(agent):
                break
            for received in descriptors:
                os.close(received)

    *streams, tether = descriptors
    if not os.read(tether, 1):  # the agent knows of us once it has written this
        os._exit(1)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    variables, address, _restart_can_follow = marshal.loads(message)
    # Where a module has set one of them, it would have done so in this rank too.
    for name, value in variables.items():
        if os.environ.get(name) == usual[name]:
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    audit.repair()
    return str(address)


def _preload(agent: socket.socket) -> tuple[Audit, dict[str, str | None]]:
    def reply(refusal: str) -> None:
        sys.stdout.flush()  # or each rank would print it again
        sys.stderr.flush()
        agent.send(marshal.dumps(refusal))

    def refuse(reason: str) -> NoReturn:
        reply(reason[:1000])
        os._exit(1)

    request: dict[str, Any] = marshal.loads(agent.recv(MAX_MESSAGE))
    usual = {name: os.environ.get(name) for name in request["varying"]}
    argv, borrowed = sys.argv[:], _script_folder()
    if request["caller"]:
        (sys.path[:], sys.argv[:]), borrowed = request["caller"], []
    sys.path[:0] = borrowed  # Python adds the script's folder itself, but only later
    audit = Audit(usual.keys(), refuse)
    thresholds = gc.get_threshold()
    gc.set_threshold(_NO_COLLECTIONS)  # imports make little garbage, and searching for it is slow
    audit.load(request["modules"])
    if "numpy" in sys.modules and script_before_import("oarlock") is not None:
        with contextlib.suppress(Exception):  # the rank will meet it again, and say so
            for name in (
                "world",
                "backends.shm.backend",
            ):  # what oarlock.init() would load in every rank
                importlib.import_module(f"oarlock.kernels.{name}")
    if gc.get_threshold()[0] == _NO_COLLECTIONS:
        gc.set_threshold(*thresholds)
    for entry in borrowed:
        if entry in sys.path:
            sys.path.remove(entry)
    sys.argv[:] = argv
    if request["restart_can_follow"]:
        _frozen_files.update(_files())
    # Collections in a rank would otherwise copy every page that holds one of these objects.
    gc.freeze()
    reply("")
    return audit, usual


def _after_exit_hooks(exit_code: Callable[[], int]) -> None:
    if exit_code() and _restart_can_follow:
        # Taking a framework's modules apart would be most of the time that the restart takes.
        for file in *_files(), *_frozen_files, sys.stdout, sys.stderr:
            with contextlib.suppress(Exception):
                file.flush()
        os._exit(exit_code())
    gc.unfreeze()  # or what the imported objects lead to, such as open files, is never finalised


def _files() -> list[io.IOBase]:
    base = io.IOBase.__mro__[1]  # its C class, which is quick to test for
    return [item for item in gc.get_objects() if issubclass(type(item), base)]


def _script_folder() -> list[str]:
    if getattr(sys.flags, "safe_path", False):
        return []
    return [os.getcwd() if sys.argv[0] == "-m" else os.path.dirname(os.path.realpath(sys.argv[0]))]


def _fork_orphan(agent: socket.socket) -> bool:
    """True in the new process. Its parent exits at once, which makes it the agent's child."""
    answer, tell = os.pipe()
    if not (parent := os.fork()):
        if pid := os.fork():
            os.setpgid(pid, pid)
            os.write(tell, marshal.dumps(pid))
            os._exit(0)
    else:
        os.waitpid(parent, 0)
    os.close(tell)
    if parent:
        agent.send(os.read(answer, 64))
    os.close(answer)
    return not parent
