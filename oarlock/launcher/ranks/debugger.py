"""Lends the terminal to one rank at a time that has reached breakpoint()."""

import contextlib
import os
import termios
from functools import partial
from typing import Any

from oarlock import linux
from oarlock.env.rank_id import name_rank
from oarlock.env.spec import STDERR, STDOUT
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.output.console import Console
from oarlock.launcher.ranks.connections import RankConnection

# A rank that steps is back at its prompt within this time, and keeps its turn. One that steps
# into a collective is not, and makes way for the ranks that it needs.
_STEP = 0.5


class Debugging:
    def __init__(self, loop: Loop, console: Console) -> None:
        self.holder: RankConnection | None = None
        self.queue: list[RankConnection] = []
        self._loop = loop
        self._console = console
        self._stepping: RankConnection | None = None
        self._turns = 0
        self._modes: list[Any] | None = None

    def ask(self, probe: RankConnection) -> None:
        self.queue.insert(0 if probe is self._stepping else len(self.queue), probe)
        if self._stepping in (None, probe):
            self._lend()

    def give_back(self, probe: RankConnection) -> None:
        if probe in self.queue:
            self.queue.remove(probe)
        if probe is self.holder:
            self.holder, self._stepping = None, probe
            if self._modes:  # a rank that dies at the prompt leaves the terminal raw
                with contextlib.suppress(termios.error):
                    termios.tcsetattr(0, termios.TCSANOW, self._modes)
            self._console.freeze(False)
            self._loop.after(_STEP, partial(self._move_on, self._turns))
        self._loop.clock.set_paused("debugger", bool(self.holder or self.queue))

    def cancel(self) -> None:
        """The job is stopping, so time must run again."""
        self.queue.clear()
        self._loop.clock.set_paused("debugger", False)

    def _move_on(self, turn: int) -> None:
        if turn == self._turns:  # the rank has not come back
            self._stepping = None
            self._lend()

    def _lend(self) -> None:
        if self.holder or not self.queue:
            return
        probe = self.holder = self.queue.pop(0)
        self._turns += 1
        self._loop.clock.set_paused("debugger", True)
        self._modes = None
        self._console.freeze(True)
        if probe is not self._stepping:
            self._console.say(f"{name_rank(probe.rank)} is at a breakpoint; timeouts are paused")
        screen = STDERR if os.isatty(STDERR) and not os.isatty(STDOUT) else STDOUT
        self._console.outlets[screen].writer.when_idle(partial(self._hand_over, probe, screen))

    def _hand_over(self, probe: RankConnection, screen: int) -> None:
        if os.isatty(0) and linux.in_background(os.getppid()):  # `fg` need not send a signal
            self._loop.after(_STEP, partial(self._hand_over, probe, screen))
        else:
            self._modes = termios.tcgetattr(0) if os.isatty(0) else None
            probe.answer((0, screen, screen))
