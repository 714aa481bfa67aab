"""Lets the agent take the stacks of a rank's children. It does so in `ranks/dumps.py`.

A child never connects to the agent, so it cannot be taken for its rank, and nothing waits for it.
It only keeps a pipe of its own, to which it writes its stacks on the same two signals as a rank.
The agent finds that pipe in /proc, and signals no process that lacks one.
"""

import _signal  # type: ignore[import-not-found]
import faulthandler
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PIPE_MODE = 0o1620  # These odd permissions tell the pipe from any that the script has made.
DUMP_BEGINS = "\n@dumping\n"
DUMP_ENDS = "\n@dumped\n"
FORKED_AT = "\n@forked "  # The line numbers of the parent's frames follow, outermost first.

# A child that multiprocessing starts afresh runs this first.
_LOADER = """\
try:
    from importlib.machinery import SourceFileLoader
    exec(SourceFileLoader(__name__, __file__).get_code(__name__)); start_afresh()
except Exception: pass"""

_descriptor = -1
_inode = 0


def start_after_fork() -> None:
    """Prepare a child that has just been forked. This must be called from the fork's own hook."""
    try:
        _start()
        lines = []
        frame = sys._getframe().f_back
        while frame:
            lines.append(str(frame.f_lineno))
            frame = frame.f_back
        _write(FORKED_AT + " ".join(reversed(lines)) + "\n")
    except Exception:  # The child goes on, and has no stacks.
        pass


def start_afresh() -> None:
    """Prepare a new interpreter, and the children that it will have."""
    _start()
    os.register_at_fork(after_in_child=start_after_fork)
    patch_multiprocessing()


def patch_multiprocessing() -> None:
    """Make the interpreters for "spawn" and "forkserver" load this module before all else."""
    __import__("multiprocessing.util")
    util: Any = sys.modules["multiprocessing.util"]  # Its import may not have returned yet.
    spawn = util.spawnv_passfds
    names = {"__name__": __name__, "__file__": __file__}

    def spawnv_passfds(path: "Any", args: "Any", passfds: "Any") -> int:
        if "-c" in args[:-1]:
            args = list(args)
            program = args.index("-c") + 1
            args[program] = f"exec({_LOADER!a}, {names!a}); {args[program]}"
        return int(spawn(path, args, passfds))

    util.spawnv_passfds = spawnv_passfds


def _start() -> None:
    global _descriptor, _inode
    if _has_pipe():  # It is the parent's.
        os.close(_descriptor)
    _descriptor = _open_pipe()
    _inode = os.fstat(_descriptor).st_ino
    # Handlers that the script has installed stay in place.
    if not callable(_signal.getsignal(_signal.SIGWINCH)):
        faulthandler.register(_signal.SIGWINCH, _descriptor)
    handler = _signal.getsignal(_signal.SIGURG)
    if not callable(handler) or str(handler.__module__).startswith("_oarlock_"):
        _signal.signal(_signal.SIGURG, _write_stacks)
        _signal.siginterrupt(_signal.SIGURG, False)


def _open_pipe() -> int:
    """Return one descriptor for both ends of a new pipe. A write to it neither waits nor kills.

    faulthandler keeps writing to its number even after a daemon has closed all descriptors. So the
    number is a high one, which the daemon's own files will not get.
    """
    reader, writer = os.pipe()
    try:
        both = os.open(f"/proc/self/fd/{writer}", os.O_RDWR | os.O_NONBLOCK)
    finally:
        os.close(reader)
        os.close(writer)
    try:
        os.fchmod(both, PIPE_MODE)
        number = min(os.sysconf("SC_OPEN_MAX"), 1024) - 1
        while os.path.exists(number):
            number -= 1
        return os.dup2(both, number, inheritable=False)
    finally:
        os.close(both)


def _has_pipe() -> bool:
    try:
        return os.fstat(_descriptor).st_ino == _inode
    except OSError:
        return False


def _write(text: str) -> None:
    os.write(_descriptor, text.encode())


def _write_stacks(*_: object) -> None:
    try:
        if _has_pipe():
            _write(DUMP_BEGINS)
            faulthandler.dump_traceback(_descriptor)
            _write(DUMP_ENDS)
    except Exception:  # The agent gets no answer, and goes on to SIGWINCH.
        pass
