"""Gives a working prompt to pdb, and to every other debugger that is built on `bdb`.

A rank's output goes to the agent, and only rank 0 has any input. So at each prompt, the debugger
borrows the launcher's terminal from the agent, and it gives the terminal back when the script goes
on. All these debuggers show their prompt in a method named `interaction`, which is wrapped here.
"""

import array
import contextlib
import functools
import os
import socket
import sys
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from oarlock.launcher.bootstrap._oarlock_connection import AgentConnection


def install(agent: "AgentConnection", base: "Any") -> None:
    """Change all subclasses of `base`, which is `bdb.Bdb`, including those that are yet to come.

    Each needs its own wrapper. PyTorch's, for example, opens /dev/stdin before it calls pdb's.
    """
    prompts = _Prompts(agent)

    def wrap(debugger_class: "Any") -> None:
        interaction = vars(debugger_class).get("interaction")
        if interaction:

            @functools.wraps(interaction)
            def at_the_terminal(debugger: "Any", *args: "Any", **keywords: "Any") -> "Any":
                # pdb.post_mortem passes no frame.
                with prompts.show(debugger, is_post_mortem=bool(args) and args[0] is None):
                    return interaction(debugger, *args, **keywords)

            debugger_class.interaction = at_the_terminal
        for subclass in debugger_class.__subclasses__():
            wrap(subclass)

    def init_subclass(debugger_class: "Any", **keywords: "Any") -> None:
        super(base, debugger_class).__init_subclass__(**keywords)
        wrap(debugger_class)

    wrap(base)
    base.__init_subclass__ = classmethod(init_subclass)  # type: ignore[arg-type]


class _Prompts:
    """Borrows the terminal for one prompt of this process at a time."""

    def __init__(self, agent: "AgentConnection") -> None:
        self._agent = agent
        self._turn = threading.RLock()
        self._has_terminal = False

    @contextlib.contextmanager
    def show(self, debugger: "Any", is_post_mortem: bool) -> "Iterator[None]":
        if not self._agent.is_open() or not _reads_stdin(debugger):
            yield
            return
        if getattr(input, "__module__", "") == "oarlock.launcher.notebook.rank":
            self._adapt(debugger)
            debugger.use_rawinput = True  # That `input` shows the notebook's prompt.
            yield
            return
        with self._turn:
            if self._has_terminal:  # A subclass calls its base, or one debugger runs in another.
                yield
                return
            self._adapt(debugger)
            with self._borrowed_terminal():
                try:
                    yield
                except SystemExit:  # That is how pdb quits from Python 3.14 on.
                    debugger.quitting = True
                    raise
                finally:
                    # After a post-mortem the script goes on, so that its own error is reported.
                    if not is_post_mortem and _has_quit_the_script(debugger):
                        self._agent.send("quit", wait=True)

    def _adapt(self, debugger: "Any") -> None:
        if getattr(debugger, "prompt", None) == "(Pdb) ":
            debugger.prompt = f"(rank {self._agent.rank} Pdb) "
        debugger.nosigint = True  # After `continue`, Ctrl-C must stop the job again.
        # Python 3.15's line editor would keep using the old prompt and streams.
        debugger.pyrepl_input = None
        # libedit shows no prompt if stdout was a pipe when it was imported, as a rank's may be.
        if _readline_is_libedit():
            debugger.use_rawinput = False

    @contextlib.contextmanager
    def _borrowed_terminal(self) -> "Iterator[None]":
        terminal = self._ask_for_terminal()
        own_streams = [os.dup(number) for number in range(len(terminal))]
        _set_standard_streams(terminal)
        self._has_terminal = True
        try:
            yield
        finally:
            self._has_terminal = False
            _set_standard_streams(own_streams)
            self._agent.send("resume")

    def _ask_for_terminal(self) -> "list[int]":
        """Wait for this rank's turn. Return the launcher's standard streams, or [] without them."""
        if not self._agent.send("debug"):
            return []
        descriptors = array.array("i")
        with socket.socket(fileno=os.dup(self._agent.descriptor)) as agent:
            agent.setblocking(True)  # The script may have set a default timeout for sockets.
            _, ancillary, _, _ = agent.recvmsg(1, socket.CMSG_SPACE(3 * descriptors.itemsize))
        for _, _, data in ancillary:
            descriptors.frombytes(data)
        return list(descriptors)


def _reads_stdin(debugger: "Any") -> bool:
    """Return False for a debugger that takes its commands from elsewhere, such as a socket."""
    if getattr(debugger, "use_rawinput", True):
        return True
    try:
        return bool(debugger.stdin.fileno() == 0)
    except (AttributeError, OSError, ValueError):
        return False


def _has_quit_the_script(debugger: "Any") -> bool:
    """Under `pdb.run` or `python -m pdb`, quitting only returns to the debugger's caller."""
    outermost = getattr(debugger, "botframe", None)
    is_run_by_debugger = outermost is not None and outermost.f_globals.get("__name__") == "bdb"
    return getattr(debugger, "quitting", False) and not is_run_by_debugger


def _readline_is_libedit() -> bool:
    readline = sys.modules.get("readline")
    return readline is not None and "libedit" in (readline.__doc__ or "")


def _set_standard_streams(descriptors: "list[int]") -> None:
    """Move these descriptors to the numbers 0, 1 and 2."""
    sys.stdout.flush()
    sys.stderr.flush()
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
