"""The changes that the bootstrap makes to a rank's interpreter.

This file has those for signals, forks and the terminal. The others are in `_oarlock_endings.py` and
`_oarlock_imports.py`, and what follows holds for them too.

Each `_patch_*` function makes one change. Some rely on details of CPython, and any of them can be
blocked by the user's own start-up code, so each is installed separately. A patch that fails, at
installation or later, is skipped silently and never changes how the script runs or exits. The agent
then knows less, and at worst has only the rank's exit code and the end of its stderr.

`oarlock doctor` tries each patch out; see `launcher/patch_checks.py`. Under `python -v`, a patch
that fails prints its error.
"""

import _signal  # type: ignore[import-not-found]
import faulthandler
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from oarlock.launcher.bootstrap._oarlock_connection import AgentConnection


class _State:
    handles_forks = False  # a forked child lets go of the connection
    children: "Any" = None  # the module _oarlock_children


_state = _State()


def install_all(agent: "AgentConnection", children: "Any") -> None:
    _state.children = children
    for patch in (
        _patch_fork,
        _patch_fatal_signals,
        _patch_sigurg,
        _patch_sigwinch,
        _patch_children,
        _patch_terminal_size,
    ):
        agent.try_patch(patch)


def _patch_fork(agent: "AgentConnection") -> None:
    """Make a forked child let go of the connection, because the child is not the rank."""

    def disconnect() -> None:
        if not agent.close():
            return
        try:
            if agent.reports_crashes:
                faulthandler.disable()
            if not callable(_signal.getsignal(_signal.SIGWINCH)):  # That would be the script's own.
                faulthandler.unregister(_signal.SIGWINCH)
        except Exception as error:
            agent.log_failure(_patch_fork, error)

    os.register_at_fork(after_in_child=disconnect)
    _state.handles_forks = True


def _patch_fatal_signals(agent: "AgentConnection") -> None:
    """Send the Python stack to the agent when the rank crashes, for example with SIGSEGV."""
    if not _state.handles_forks:
        raise RuntimeError("the crash of a forked child would be taken for the rank's")
    faulthandler.enable(agent.descriptor)
    agent.reports_crashes = True


def _patch_sigurg(agent: "AgentConnection") -> None:
    """Send all threads' stacks on SIGURG. The handler runs safely, between two bytecodes.

    SIGURG and SIGWINCH are ignored by default, so asking for stacks can never kill a process.
    """
    dump_traceback = faulthandler.dump_traceback

    def send_stacks(*_: object) -> None:
        if agent.is_sending() or not agent.send("dumping"):
            return
        try:
            dump_traceback(agent.descriptor)
        except Exception as error:  # The agent gets no answer, and goes on to SIGWINCH.
            agent.log_failure(_patch_sigurg, error)
        else:
            agent.send("dumped")

    _signal.signal(_signal.SIGURG, send_stacks)
    _signal.siginterrupt(_signal.SIGURG, False)


def _patch_sigwinch(agent: "AgentConnection") -> None:
    """Send all threads' stacks on SIGWINCH, which works even inside a C call that is stuck."""
    faulthandler.register(_signal.SIGWINCH, agent.descriptor)


def _patch_children(agent: "AgentConnection") -> None:
    """Let the agent take the stacks of forked children."""
    os.register_at_fork(after_in_child=_state.children.start_after_fork)


def _patch_terminal_size(agent: "AgentConnection") -> None:
    """Make stdin as wide as stdout, which leaves room for the rank's tag.

    Rank 0's stdin is the launcher's own terminal, and rich asks stdin for the width first.
    """
    size_of = os.get_terminal_size

    def get_terminal_size(descriptor: int = 1) -> os.terminal_size:
        size = size_of(descriptor)
        if descriptor == 0:
            for output in 1, 2:
                if os.isatty(output):
                    return size_of(output)
        return size

    if os.isatty(0):
        # With the original's names, the function can still be pickled.
        get_terminal_size.__module__ = "os"
        get_terminal_size.__qualname__ = "get_terminal_size"
        os.get_terminal_size = get_terminal_size
