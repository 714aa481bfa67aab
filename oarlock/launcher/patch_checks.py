"""Finds out, for `oarlock doctor`, which of oarlock's interpreter patches work in this Python.

A bootstrap patch that is installed without an error may still have no effect, for example in a new
version of Python. So each one is tried out: a small program runs with the bootstrap, as a rank
would, and this module listens in place of the agent.
"""

import contextlib
import os
import subprocess
import sys
from multiprocessing.connection import wait
from typing import NamedTuple, NoReturn

from oarlock.launcher.base import sockets
from oarlock.launcher.preload.audit import Audit
from oarlock.launcher.ranks.connections import bootstrap_variables

_TIMEOUT = 30.0  # seconds for which a program may be silent
# With these set, a program would show the user's choice instead of the patch's effect.
_MISLEADING_VARIABLES = ("PYTHONBREAKPOINT", "PYTHONDEVMODE", "PYTHONFAULTHANDLER")
_HIDE_WORKING_FOLDER = "import sys; sys.path[:] = filter(None, sys.path)\n"


class Trial(NamedTuple):
    """How to try out one of the bootstrap's patches."""

    name: str
    loss: str  # what a job loses without the patch
    program: str
    expected: bytes | None  # what the agent must receive; if None, the program must succeed


_CONNECTION = Trial(
    "the connection to the agent",
    "reports have only exit codes and the end of stderr, and there are no stacks",
    "pass",
    b"@hello",
)

_FORK_PROGRAM = """
import os
count_open = lambda: sum(map(os.path.exists, range(64)))
inherited = count_open()
if os.fork() == 0:
    os._exit(count_open() == inherited)
assert os.wait()[1] == 0
"""

_PATCHES = (
    Trial(
        "os.register_at_fork",
        "a rank's forked children keep its connection to the agent open",
        _FORK_PROGRAM,
        None,
    ),
    Trial(
        "faulthandler.enable",
        "the report of a crash has no Python line",
        # A real crash could leave a core dump behind.
        "import faulthandler; assert faulthandler.is_enabled()",
        None,
    ),
    Trial(
        "SIGURG",
        "stacks take longer to arrive",
        "import signal; signal.raise_signal(signal.SIGURG)",
        b"@dumped",
    ),
    Trial(
        "SIGWINCH",
        "a rank that is stuck in C shows no stack",
        "import signal; signal.raise_signal(signal.SIGWINCH)",
        b"most recent call first",
    ),
    # Either of the next two patches reports an exception, so each program removes the other one.
    Trial(
        "sys.excepthook",
        "every failing rank prints its traceback, not only the one to blame",
        "import threading; vars(threading)['_shutdown'] = lambda: None; raise ValueError",
        b"@raised",
    ),
    Trial(
        "threading._shutdown",
        "a script that replaces sys.excepthook is reported by its exit code",
        "import sys; vars(sys)['excepthook'] = sys.__excepthook__; raise ValueError",
        b"@raised",
    ),
    Trial(
        "SystemExit.code",
        "sys.exit is noticed only when the process ends, and without its line",
        "import sys; sys.exit(3)",
        b"@exiting",
    ),
    Trial(
        "bdb.Bdb",
        "breakpoint() and other debuggers do not get the terminal",
        "breakpoint(); pass",
        b"@debug",
    ),
    Trial(
        "multiprocessing.util",
        "children that multiprocessing spawns show no stack",
        "from multiprocessing import util; assert 'oarlock' in util.spawnv_passfds.__module__",
        None,
    ),
    Trial(
        "sys.meta_path",
        "a crash under Paddle has no Python line, and mpi4py needs --mpi pmi or --mpi pmix",
        "import sys; assert '_ImportWatcher' in [type(f).__name__ for f in sys.meta_path]",
        None,
    ),
)


def failing_bootstrap_patches() -> list[Trial]:
    """Return the trials that fail. Without the connection, no patch is installed or tried."""
    if not _passes(_CONNECTION):
        return [_CONNECTION]
    return [trial for trial in _PATCHES if not _passes(trial)]


def failing_preload_patches() -> list[str]:
    """Return the names of the patches that the template could not apply.

    Each is applied to this process and removed at once.
    """

    def refuse(reason: str) -> NoReturn:
        raise RuntimeError(reason)

    failing = []
    for patch in Audit([], refuse).all_patches():
        try:
            with patch.apply():
                pass
        except Exception:
            failing.append(patch.name)
    return failing


def _passes(trial: Trial) -> bool:
    with sockets.private_folder() as folder:
        returncode, received = _run_as_rank(trial.program, os.path.join(folder, "bootstrap"))
    if trial.expected is None:
        return returncode == 0
    return trial.expected in received


def _run_as_rank(program: str, socket_path: str) -> tuple[int | None, bytes]:
    """Run a program with the bootstrap. Return its exit code and all that it sent to the agent."""
    environ = {
        name: value for name, value in os.environ.items() if name not in _MISLEADING_VARIABLES
    }
    environ |= bootstrap_variables(f"0:0:{socket_path}", environ)
    # This pipe becomes readable when the program exits, which it may do without connecting.
    has_exited, held_by_program = os.pipe()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, has_exited)
        with open(held_by_program, "wb"):
            listener = cleanup.enter_context(sockets.Listener(socket_path))
            process = subprocess.Popen(
                [sys.executable, "-c", _HIDE_WORKING_FOLDER + program],
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[held_by_program],
            )
        cleanup.enter_context(process)
        cleanup.callback(process.kill)

        received = b""
        ready = wait([listener.fileno(), has_exited], _TIMEOUT)
        if listener.fileno() in ready:
            received = _act_as_agent(listener)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_TIMEOUT)
        return process.returncode, received


def _act_as_agent(listener: sockets.Listener) -> bytes:
    """Accept the program's connection, and return all that arrives until it closes."""
    received = b""
    connection, _ = listener.accept()
    with connection:
        connection.settimeout(_TIMEOUT)
        # The bootstrap waits for one byte after some messages, so it gets plenty in advance.
        with contextlib.suppress(OSError):
            connection.sendall(b"." * 16)
        with contextlib.suppress(OSError):
            while data := connection.recv(1 << 16):
                received += data
    return received
