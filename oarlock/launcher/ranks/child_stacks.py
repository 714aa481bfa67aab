"""Takes the stacks of the ranks' Python descendants, such as a data loader's workers.

Their side is in `bootstrap/_oarlock_children.py`. The agent knows nothing of them until it is asked
for stacks. It then looks in /proc for the pipe that each of them keeps.
"""

import contextlib
import os
import re
import signal
from collections.abc import Callable, Mapping
from functools import partial

from oarlock import linux
from oarlock.launcher.base import tree
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.bootstrap._oarlock_children import (
    DUMP_BEGINS,
    DUMP_ENDS,
    FORKED_AT,
    PIPE_MODE,
)
from oarlock.launcher.failure.stacks import ChildDump, Dumps

# The pipes are opened and read this often during a request. To watch them instead would take a
# descriptor for each child, and a rank may have more children than the agent has descriptors.
_INTERVAL = 0.05
_PIPE_SIZE = 1 << 16
_MOST_TEXT = 4 << 20  # All dumps of a host must fit into one message.

Done = Callable[[Dumps], None]


class ChildStacks:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        # Requests that overlap share these, or each would read a part of a child's answer.
        self._asked: dict[int, _Child] = {}

    def collect(self, scripts: Mapping[int, list[int]], done: Done) -> None:
        """Call `done` within about a second. `scripts` has the pids of each rank's own Pythons."""
        if not any(scripts.values()):  # It takes a while to list all processes.
            done({rank: [] for rank in scripts})
            return
        children = {
            rank: [self._asked.get(pid) or _Child(pid, pipe) for pid, pipe in found.items()]
            for rank, found in _python_descendants(scripts).items()
        }
        new = [c for some in children.values() for c in some if c.pid not in self._asked]
        self._asked |= {child.pid: child for child in new}
        patience = 0.4 + min(0.002 * len(new), 0.6)
        for child in new:
            child.ask(self._loop.clock.now(), patience)
        self._check(children, done)

    def _check(self, children: Mapping[int, list["_Child"]], done: Done) -> None:
        everyone = [child for some in children.values() for child in some]
        for child in everyone:
            if not child.is_finished:
                child.check(self._loop.clock.now())
            if child.is_finished and self._asked.get(child.pid) is child:
                del self._asked[child.pid]
        if not all(child.is_finished for child in everyone):
            self._loop.after(_INTERVAL, partial(self._check, children, done))
            return
        room = _MOST_TEXT
        dumps: Dumps = {rank: [] for rank in children}
        for rank, some in children.items():
            for child in some:
                room -= len(child.dump)
                if not child.has_left:
                    text = child.dump if room >= 0 else ""
                    dumps[rank].append(ChildDump(child.pid, child.forked_at, text))
        done(dumps)


class _Child:
    """One child's answer. Like a rank, it is sent SIGURG first, and SIGWINCH if it stays silent."""

    def __init__(self, pid: int, pipe: linux.Pipe | None) -> None:
        self.pid = pid
        self.forked_at: list[int] = []
        self.is_finished = pipe is None
        self.has_left = False  # It has exited, or runs another program.
        self._pipe = pipe
        self._received = ""
        self._has_insisted = False
        self._patience = self._deadline = 0.0

    @property
    def dump(self) -> str:
        return self._received.rpartition(DUMP_BEGINS)[2].partition(DUMP_ENDS)[0]

    def ask(self, now: float, patience: float) -> None:
        self._patience = patience
        self._deadline = now + patience
        self._read()
        self._received = ""  # These were late answers to earlier requests.
        if not self.is_finished:
            tree.send([self.pid], signal.SIGURG)

    def check(self, now: float) -> None:
        self._read()
        if DUMP_ENDS in self._received or (now >= self._deadline and self._has_insisted):
            self.is_finished = True
        elif now >= self._deadline and not self.is_finished:
            self._has_insisted = True
            self._deadline = now + self._patience
            tree.send([self.pid], signal.SIGWINCH)

    def _read(self) -> None:
        if self._pipe is None:
            return
        try:
            with linux.open_pipe(self._pipe) as pipe:
                text = (pipe.read(_PIPE_SIZE) or b"").decode(errors="replace")
                # The child says only once where it was forked, so that is put back for next time.
                if forked := re.search(f"{FORKED_AT}([0-9 ]*)\n", text):
                    self.forked_at = [int(line) for line in forked[1].split()]
                    pipe.write(forked[0].encode())
                    text = text.replace(forked[0], "")
                self._received += text
        except OSError:
            self.has_left = self.is_finished = True


def _python_descendants(
    scripts: Mapping[int, list[int]],
) -> dict[int, dict[int, linux.Pipe | None]]:
    """Return each rank's Python descendants by pid, each with its pipe if it has one."""
    by_parent = linux.children_by_parent()
    groups = {process.pid: process.group for some in by_parent.values() for process in some}
    all_scripts = {pid for pids in scripts.values() for pid in pids}
    found: dict[int, dict[int, linux.Pipe | None]] = {rank: {} for rank in scripts}
    seen = set()
    for rank, pids in scripts.items():
        below = [child for pid in pids for child in by_parent.pop(pid, ())]
        # The agent inherits a process whose parent has exited. Its group still shows whose it is.
        own_groups = {groups.get(pid) for pid in pids}
        for orphan in by_parent[os.getpid()]:
            if orphan.group in own_groups and orphan.pid != orphan.group:
                below.append(orphan)
        for process in below:  # The list grows as the loop goes down the tree.
            if process.pid in all_scripts:
                continue
            below += by_parent.pop(process.pid, ())
            with contextlib.suppress(OSError):  # The process has gone, or is another user's.
                pipe = linux.find_pipe(process.pid, PIPE_MODE)
                # A child that C code has forked still has its parent's pipe.
                if pipe and pipe.inode not in seen:
                    seen.add(pipe.inode)
                    found[rank][process.pid] = pipe
                elif linux.program_of(process.pid).startswith("python"):
                    found[rank][process.pid] = None
    return found
