"""pdb for a rank: at each prompt it borrows the launcher's terminal from the agent."""

import array
import contextlib
import os
import pdb
import socket
import sys
from collections.abc import Iterator
from typing import Any


class Debugger(pdb.Pdb):
    def __init__(self, link: Any) -> None:
        super().__init__(nosigint=True)  # after `continue`, Ctrl-C stops the job again
        self.prompt = f"(rank {link.rank} Pdb) "
        self._link = link
        self.pyrepl_input = None  # Python 3.15's line editor has noted the old prompt and streams
        # libedit shows no prompt if stdout was a pipe when it was imported, as a rank's is.
        if "libedit" in (getattr(sys.modules.get("readline"), "__doc__", None) or ""):
            self.use_rawinput = False

    def interaction(self, *args: Any) -> None:
        with self._terminal():
            super().interaction(*args)

    def do_quit(self, arg: str) -> bool:
        self._link.send("quit", wait=True)
        self.set_quit()
        return True

    do_q = do_exit = do_EOF = do_quit

    @contextlib.contextmanager
    def _terminal(self) -> "Iterator[None]":
        lent = array.array("i")
        if self._link.send("debug"):
            with socket.socket(fileno=os.dup(self._link.descriptor)) as agent:
                for _, _, data in agent.recvmsg(1, socket.CMSG_SPACE(3 * lent.itemsize))[1]:
                    lent.frombytes(data)
        own = [os.dup(number) for number in range(len(lent))]
        _adopt(list(lent))
        try:
            yield
        finally:
            _adopt(own)
            self._link.send("resume")


def _adopt(descriptors: "list[int]") -> None:
    """Make these the standard streams."""
    sys.stdout.flush()
    sys.stderr.flush()
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
