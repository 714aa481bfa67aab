"""Reaps the agent's children, and tells whoever started one that it has exited."""

import signal
from collections.abc import Callable

from oarlock.launcher.base import tree
from oarlock.launcher.base.loop import Loop


class Children:
    def __init__(self, loop: Loop) -> None:
        # The agent is a subreaper, so processes that the ranks leave behind become its children
        # too. This counts those that were ended by the signals with which the agent clears up.
        self.orphans_killed = 0
        self._on_exit: dict[int, Callable[[int], None]] = {}
        loop.on_signal(signal.SIGCHLD, self.reap)

    def watch(self, pid: int, on_exit: Callable[[int], None]) -> None:
        """Have `on_exit` called with the child's return code."""
        self._on_exit[pid] = on_exit

    def reap(self) -> None:
        for pid, returncode in list(tree.reap()):
            if pid in self._on_exit:
                self._on_exit.pop(pid)(returncode)
            elif returncode in (-signal.SIGTERM, -signal.SIGKILL):
                self.orphans_killed += 1
