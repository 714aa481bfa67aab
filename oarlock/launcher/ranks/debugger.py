"""Lends the terminal to one rank at a time that has stopped in a debugger."""

import contextlib
import os
import termios
from functools import partial
from typing import Any, NamedTuple

from oarlock import linux
from oarlock.env.rank_id import name_rank
from oarlock.env.spec import STDERR, STDOUT
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.events import EventStream, RankStateChanged
from oarlock.launcher.output.console import Console
from oarlock.launcher.ranks.connections import RankConnection

# A rank gives the terminal back after each command, such as `next`. If it is at its prompt again
# within this many seconds, it keeps its turn. One that has stepped into a collective is not, and
# so makes way for the ranks that it is waiting for.
_STEP = 0.5


class _Borrower(NamedTuple):
    rank: int
    connection: RankConnection


class TerminalLender:
    """The job's clock stands still while any rank is at a prompt, or is waiting for one."""

    def __init__(self, loop: Loop, console: Console, events: EventStream) -> None:
        self._loop = loop
        self._console = console
        self._events = events
        self._holder: _Borrower | None = None
        self._queue: list[_Borrower] = []
        self._stepping: _Borrower | None = None  # It has just given the terminal back.
        self._loans = 0
        self._terminal_modes: list[Any] | None = None
        self._first_modes: list[Any] | None = None  # These are from before rank 0 could change any.
        # A pager that reads our stdout would have set modes of its own.
        if console.outlets[STDOUT].is_terminal and _has_keyboard():
            with contextlib.suppress(termios.error):
                self._first_modes = termios.tcgetattr(0)

    @property
    def holder_pid(self) -> int | None:
        if self._holder is None:
            return None
        return self._holder.connection.pid

    def ask(self, rank: int, connection: RankConnection) -> None:
        borrower = _Borrower(rank, connection)
        self._events.emit(RankStateChanged(rank, "debugging"))
        if borrower == self._stepping:
            self._queue.insert(0, borrower)
        else:
            self._queue.append(borrower)
        if self._stepping in (None, borrower):
            self._lend()

    def give_back(self, rank: int, connection: RankConnection) -> None:
        """Take the terminal back from a process, or take that process out of the queue.

        This is also called whenever one of a rank's Python processes has ended.
        """
        borrower = _Borrower(rank, connection)
        if borrower == self._holder:
            self._holder = None
            self._stepping = borrower
            if self._terminal_modes:  # A rank that dies at the prompt leaves the terminal raw.
                with contextlib.suppress(termios.error):
                    termios.tcsetattr(0, termios.TCSANOW, self._terminal_modes)
            self._console.freeze(False)
            self._loop.after(_STEP, partial(self._move_on, self._loans))
        elif borrower in self._queue:
            self._queue.remove(borrower)
        else:
            # Rank 0 shares our stdin, and may have died in a line editor with the echo off.
            if rank == 0 and self._first_modes and not self._holder and _has_keyboard():
                with contextlib.suppress(termios.error):
                    termios.tcsetattr(0, termios.TCSANOW, self._first_modes)
            return
        self._events.emit(RankStateChanged(rank, "running"))
        self._loop.clock.set_paused("debugger", bool(self._holder or self._queue))

    def cancel(self) -> None:
        """Lend the terminal to nobody else. The job is stopping, so its clock must run again."""
        self._queue.clear()
        self._loop.clock.set_paused("debugger", False)

    def _move_on(self, loans: int) -> None:
        if loans == self._loans:  # The rank that was stepping has not come back.
            self._stepping = None
            self._lend()

    def _lend(self) -> None:
        if self._holder or not self._queue:
            return
        holder = self._queue.pop(0)
        self._holder = holder
        self._loans += 1
        self._loop.clock.set_paused("debugger", True)
        self._terminal_modes = None
        self._console.freeze(True)
        if holder != self._stepping:
            self._events.say(f"{name_rank(holder.rank)} is at a breakpoint; timeouts are paused")
        screen = STDOUT
        if os.isatty(STDERR) and not os.isatty(STDOUT):
            screen = STDERR
        hand_over = partial(self._hand_over, holder.connection, screen)
        self._console.outlets[screen].writer.when_idle(hand_over)

    def _hand_over(self, connection: RankConnection, screen: int) -> None:
        if os.isatty(0):
            if linux.in_background(os.getppid()):
                # `fg` need not send a signal, so the only way to notice it is to look again.
                self._loop.after(_STEP, partial(self._hand_over, connection, screen))
                return
            self._terminal_modes = termios.tcgetattr(0)
        connection.answer((0, screen, screen))


def _has_keyboard() -> bool:
    """Return whether stdin is a terminal, and the job is in its foreground."""
    return os.isatty(0) and not linux.in_background(os.getppid())
