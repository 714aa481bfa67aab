"""A child process of the agent whose output is captured. Ranks are such, and so is the template."""

import contextlib
import os
import shutil
import signal
from collections.abc import Callable, Mapping, Sequence

from oarlock import linux
from oarlock.env.spec import STDERR, STDOUT, Spec
from oarlock.launcher.base.children import Children
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.output.console import Console, Outlet
from oarlock.launcher.output.logs import Logs
from oarlock.launcher.output.stream import Stream

# A pager would wait for keys on the pseudo-terminal, where none ever come.
_NO_PAGER = {"PAGER": "cat", "GIT_PAGER": "cat", "MANPAGER": "cat"}


class Process:
    """It is made first and started afterwards, by `execute` or by `adopt`.

    `stdout` and `stderr` are the same stream if both lead to one terminal.
    """

    def __init__(self, children: Children, stdout: Stream, stderr: Stream) -> None:
        self.stdout = stdout
        self.stderr = stderr
        self.pid = 0  # The process leads a process group of the same number.
        self.returncode: int | None = None
        self.code_if_killed: int = -signal.SIGKILL  # MPI_Abort asks for a kill with its own code.
        self._children = children
        self._on_exit: Callable[[int], None] | None = None
        # The kernel kills the process group when the agent's end of this pipe closes, even if
        # that happens because the agent was killed.
        self._lifeline_reader, self._lifeline = os.pipe()

    @property
    def running(self) -> bool:
        return self.pid != 0 and self.returncode is None

    @property
    def descriptors(self) -> tuple[int, int, int]:
        """The process must be given these: its stdout, its stderr, and its end of the lifeline."""
        return self.stdout.write_end, self.stderr.write_end, self._lifeline_reader

    def on_exit(self, callback: Callable[[int], None]) -> None:
        """Have a callback called with the return code, once the process has been reaped."""
        self._on_exit = callback

    def execute(self, command: Sequence[str], environ: Mapping[str, str], has_stdin: bool) -> None:
        """Start a program. Raises OSError if it cannot be run."""
        actions: list[tuple[int | str, ...]] = [
            (os.POSIX_SPAWN_DUP2, self.stdout.write_end, STDOUT),
            (os.POSIX_SPAWN_DUP2, self.stderr.write_end, STDERR),
        ]
        if not has_stdin:
            actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
        if self.stdout.is_pty:
            environ = {**environ, **_NO_PAGER}
        os.set_inheritable(self._lifeline_reader, True)
        pid = os.posix_spawn(
            _locate(command[0], environ),
            list(command),
            environ,
            file_actions=actions,
            setpgroup=0,
            setsigmask=(),
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these; the child must not.
        )
        self.adopt(pid)

    def adopt(self, pid: int) -> None:
        """Take charge of a child that leads a process group and has been given the descriptors."""
        self.pid = pid
        self._children.watch(pid, self._exited)
        # A rank that the template has forked waits for this byte. It must be written first,
        # because any activity on the pipe kills the group once the lifeline is armed.
        os.write(self._lifeline, b".")
        with contextlib.suppress(ProcessLookupError):
            linux.kill_group_on_hangup(self._lifeline_reader, pid)
        for descriptor in set(self.descriptors):
            os.close(descriptor)

    def drain(self) -> None:
        """Pass on all that the process has written so far."""
        self.stdout.drain()
        self.stderr.drain()

    def close(self) -> None:
        """Release the pipes. This kills the process group if it still runs."""
        self._on_exit = None
        self.drain()
        self.stdout.close()
        self.stderr.close()
        os.close(self._lifeline)
        if not self.pid:
            for descriptor in set(self.descriptors):
                os.close(descriptor)

    def _exited(self, returncode: int) -> None:
        if returncode == -signal.SIGKILL:
            returncode = self.code_if_killed
        self.returncode = returncode
        if self._on_exit:
            self._on_exit(returncode)


class ProcessFactory:
    """Makes processes whose output goes to this agent's console and logs."""

    def __init__(self, loop: Loop, children: Children, console: Console, logs: Logs) -> None:
        self.children = children
        self.console = console
        self.logs = logs
        self._loop = loop

    def new(self, spec: Spec, rank: int, local_rank: int) -> Process:
        """Make a process, not yet started, whose output counts as this rank's."""
        outlets = self._outlets_for(spec, rank, local_rank)
        stdout = Stream(self._loop, rank, STDOUT, outlets[STDOUT], self.logs, pty=True)
        if stdout.is_pty and outlets[STDERR] is outlets[STDOUT]:
            # Both move the same cursor, so their order matters, and two streams would lose it.
            return Process(self.children, stdout, stdout)
        stderr = Stream(self._loop, rank, STDERR, outlets[STDERR], self.logs, pty=True)
        stdout.sibling, stderr.sibling = stderr, stdout
        return Process(self.children, stdout, stderr)

    def renumber(self, process: Process, spec: Spec, rank: int, local_rank: int) -> None:
        """Have a running process's output count as another rank's from now on."""
        outlets = self._outlets_for(spec, rank, local_rank)
        process.drain()
        process.stderr.renumber(rank, outlets[STDERR])
        process.stdout.renumber(rank, outlets[STDOUT])

    def _outlets_for(self, spec: Spec, rank: int, local_rank: int) -> dict[int, Outlet | None]:
        outlets: dict[int, Outlet | None] = {STDOUT: None, STDERR: None}
        for stream in outlets:
            if spec.shows(rank, local_rank, stream):
                outlets[stream] = self.console.outlets[stream]
        return outlets


def _locate(program: str, environ: Mapping[str, str]) -> str:
    """Find a program by the rank's own PATH, which --env may have changed."""
    if os.sep in program:
        return program
    return shutil.which(program, path=environ.get("PATH")) or program
