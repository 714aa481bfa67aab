"""Takes the stacks of this host's ranks, and of their Python descendants, such as data loaders.

Each process is sent SIGURG, which it answers safely between two bytecodes. One that is stuck inside
a call never gets that far. It is then sent SIGWINCH, which faulthandler answers from the signal
handler.

A rank's script answers on its connection to the agent. A descendant has none, and answers on a pipe
that the agent finds in /proc. Its side is in `bootstrap/_oarlock_children.py`.
"""

import contextlib
import os
import re
import signal
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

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
from oarlock.launcher.ranks.connections import RankConnection, RankConnections

# The pipes are opened and read this often during a request. To watch them instead would take a
# descriptor for each child, and a rank may have more children than the agent has descriptors.
_INTERVAL = 0.05
_PIPE_SIZE = 1 << 16
_MOST_TEXT = 4 << 20  # All dumps of a host must fit into one message.


class _Script:
    """A rank's script, and its answer."""

    def __init__(self, connection: RankConnection) -> None:
        self.pid = connection.pid
        self.connection = connection
        self.dump = ""  # This is a copy, because the next request clears the connection's.


class _Child:
    """A descendant of a rank's script, and what it has answered so far."""

    def __init__(self, pid: int, pipe: linux.Pipe | None) -> None:
        self.pid = pid
        self.pipe = pipe
        self.forked_at: list[int] = []
        self.has_left = False  # It has exited, or runs another program.
        self.received = ""

    @property
    def dump(self) -> str:
        return self.received.rpartition(DUMP_BEGINS)[2].partition(DUMP_ENDS)[0]

    def read(self) -> None:
        assert self.pipe
        try:
            with linux.open_pipe(self.pipe) as pipe:
                text = (pipe.read(_PIPE_SIZE) or b"").decode(errors="replace")
                # The child says only once where it was forked, so that is put back for next time.
                if forked := re.search(f"{FORKED_AT}([0-9 ]*)\n", text):
                    self.forked_at = [int(line) for line in forked[1].split()]
                    pipe.write(forked[0].encode())
                    text = text.replace(forked[0], "")
                self.received += text
        except OSError:
            self.has_left = True


_Process = _Script | _Child


class _Request(NamedTuple):
    processes: dict[int, list[_Process]]  # by rank
    awaited: set[int]  # These are the pids of those that have yet to answer.
    done: Callable[[Dumps], None]


class DumpCollector:
    def __init__(self, loop: Loop, connections: RankConnections) -> None:
        self._loop = loop
        self._connections = connections
        self._requests: list[_Request] = []
        # These are by pid. Requests that overlap share them, or each would get part of an answer.
        self._asked: dict[int, _Process] = {}
        connections.on_dump_ended = self._stop_waiting_for

    def collect(self, ranks: Iterable[int], done: Callable[[Dumps], None]) -> None:
        """Ask these ranks and their children for stacks. `done` is called in about a second."""
        scripts = {rank: self._connections.of(rank) for rank in ranks}
        processes: dict[int, list[_Process]] = {}
        for rank, connections in scripts.items():
            processes[rank] = [self._asked.get(each.pid) or _Script(each) for each in connections]
        if any(scripts.values()):  # It takes a while to list all processes.
            pids = {rank: [script.pid for script in scripts[rank]] for rank in scripts}
            for rank, pipes in _python_descendants(pids).items():
                for pid, pipe in pipes.items():
                    processes[rank].append(self._asked.get(pid) or _Child(pid, pipe))
        everyone = [process for some in processes.values() for process in some]
        self._ask([process for process in everyone if process.pid not in self._asked])
        awaited = {process.pid for process in everyone if process.pid in self._asked}
        if awaited:
            self._requests.append(_Request(processes, awaited, done))
        else:
            done(_dumps_of(processes))

    def _ask(self, processes: list[_Process]) -> None:
        scripts = [process for process in processes if isinstance(process, _Script)]
        children = [each for each in processes if isinstance(each, _Child) and each.pipe]
        # Late answers to earlier requests are thrown away.
        for script in scripts:
            script.connection.dump = ""
        for child in children:
            child.read()
            child.received = ""
        asked: list[_Process] = [*scripts, *(child for child in children if not child.has_left)]
        if not asked:
            return
        self._asked |= {process.pid: process for process in asked}
        tree.send(self._still_asked(asked), signal.SIGURG)
        patience = 0.4 + 0.005 * len(scripts) + min(0.002 * len(children), 0.6)
        self._loop.after(patience, partial(self._insist, asked, patience))
        self._keep_reading(children)

    def _keep_reading(self, children: list[_Child]) -> None:
        if self._read(children):
            self._loop.after(_INTERVAL, partial(self._keep_reading, children))

    def _read(self, processes: Iterable[_Process]) -> bool:
        """Read the pipes of the children among these. Say whether any of them is still awaited."""
        is_any_awaited = False
        for process in processes:
            if isinstance(process, _Child) and self._asked.get(process.pid) is process:
                process.read()
                if process.has_left or DUMP_ENDS in process.received:
                    self._stop_waiting_for(process.pid)
                else:
                    is_any_awaited = True
        return is_any_awaited

    def _insist(self, processes: list[_Process], patience: float) -> None:
        self._read(processes)
        tree.send(self._still_asked(processes), signal.SIGWINCH)
        # Such a dump does not say when it ends.
        self._loop.after(patience, partial(self._give_up, processes))

    def _give_up(self, processes: list[_Process]) -> None:
        self._read(processes)
        for pid in self._still_asked(processes):
            self._stop_waiting_for(pid)

    def _still_asked(self, processes: list[_Process]) -> list[int]:
        return [process.pid for process in processes if self._asked.get(process.pid) is process]

    def _stop_waiting_for(self, pid: int) -> None:
        process = self._asked.pop(pid, None)
        if isinstance(process, _Script):
            process.dump = process.connection.dump
        for request in self._requests:
            request.awaited.discard(pid)
        answered = [request for request in self._requests if not request.awaited]
        self._requests = [request for request in self._requests if request.awaited]
        for request in answered:
            request.done(_dumps_of(request.processes))


def _dumps_of(processes: dict[int, list[_Process]]) -> Dumps:
    room = _MOST_TEXT
    dumps: Dumps = {rank: [] for rank in processes}
    for rank, some in processes.items():
        for process in some:
            if isinstance(process, _Script):
                dumps[rank].append(process.dump)
            elif not process.has_left:
                room -= len(process.dump)
                text = process.dump if room >= 0 else ""
                dumps[rank].append(ChildDump(process.pid, process.forked_at, text))
    return dumps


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
