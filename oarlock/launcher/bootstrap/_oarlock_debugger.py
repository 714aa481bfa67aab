"""The debugger that breakpoint() starts in a rank.

A rank's standard streams are pipes to the agent. So at each prompt, the debugger borrows the
launcher's terminal from the agent, and it gives the terminal back when the script goes on.
"""

import array
import contextlib
import os
import pdb
import socket
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from oarlock.launcher.bootstrap._oarlock_connection import AgentConnection


class Debugger(pdb.Pdb):
    """A pdb that uses the launcher's terminal, and whose `quit` ends the whole job."""

    def __init__(self, agent: "AgentConnection") -> None:
        super().__init__(nosigint=True)  # After `continue`, Ctrl-C must stop the job again.
        self.prompt = f"(rank {agent.rank} Pdb) "
        self._agent = agent
        # Python 3.15's line editor would keep using the old prompt and streams.
        self.pyrepl_input = None
        # libedit shows no prompt if stdout was a pipe when it was imported, as a rank's is.
        if _readline_is_libedit():
            self.use_rawinput = False

    def interaction(self, *args: "Any") -> None:
        with self._borrowed_terminal():
            super().interaction(*args)

    def do_quit(self, arg: str) -> bool:
        self._agent.send("quit", wait=True)
        self.set_quit()
        return True

    do_q = do_exit = do_EOF = do_quit

    @contextlib.contextmanager
    def _borrowed_terminal(self) -> "Iterator[None]":
        terminal = self._ask_for_terminal()
        own_streams = [os.dup(number) for number in range(len(terminal))]
        _set_standard_streams(terminal)
        try:
            yield
        finally:
            _set_standard_streams(own_streams)
            self._agent.send("resume")

    def _ask_for_terminal(self) -> "list[int]":
        """Wait for this rank's turn. Return the launcher's standard streams, or [] without them."""
        if not self._agent.send("debug"):
            return []
        descriptors = array.array("i")
        with socket.socket(fileno=os.dup(self._agent.descriptor)) as agent:
            _, ancillary, _, _ = agent.recvmsg(1, socket.CMSG_SPACE(3 * descriptors.itemsize))
        for _, _, data in ancillary:
            descriptors.frombytes(data)
        return list(descriptors)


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
