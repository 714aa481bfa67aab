"""One rank's process: starting it, and sending it signals."""

import contextlib
import os
import signal
from collections.abc import Mapping, Sequence

from oarlock import linux
from oarlock.env.rank_id import RankId
from oarlock.env.spec import STDERR, STDOUT
from oarlock.launcher.base import tree
from oarlock.launcher.context import Context
from oarlock.launcher.failure.blame import Evidence
from oarlock.launcher.output.stream import Stream
from oarlock.rendezvous.store.messages import Waiting


class Rank:
    def __init__(self, number: int, stdout: Stream, stderr: Stream) -> None:
        self.number = number
        self.id = RankId.from_number(number)
        self.stdout = stdout
        self.stderr = stderr
        self.evidence = Evidence(number)
        self.pid = 0  # it leads a process group of its own
        self.doomed_at = 0.0  # when its script last ended badly
        self.waiting: Waiting | None = None
        # Closing it kills the rank's group, even if that is because we ourselves were killed.
        self._tethered, self._tether = os.pipe()

    @property
    def running(self) -> bool:
        return bool(self.pid) and self.evidence.returncode is None

    @property
    def reads_stdin(self) -> bool:
        """From another session, a background job's rank could take what is typed for the shell."""
        return self.number == 0 and not (os.isatty(0) and linux.in_background(os.getppid()))

    @property
    def descriptors(self) -> tuple[int, int, int]:
        """What its process must be given: stdout, stderr, and the tether."""
        return self.stdout.write_end, self.stderr.write_end, self._tethered

    def execute(self, command: Sequence[str], environ: Mapping[str, str]) -> None:
        actions: list[tuple[int | str, ...]] = [
            (os.POSIX_SPAWN_DUP2, self.stdout.write_end, STDOUT),
            (os.POSIX_SPAWN_DUP2, self.stderr.write_end, STDERR),
        ]
        if not self.reads_stdin:
            actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
        os.set_inheritable(self._tethered, True)
        pid = os.posix_spawn(
            _locate(command[0], environ),
            list(command),
            environ,
            file_actions=actions,
            setpgroup=0,
            setsigmask=(),
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these
        )
        self.adopt(pid)

    def adopt(self, pid: int) -> None:
        """This child, which leads a process group and has the descriptors, is now the rank."""
        self.pid = self.evidence.pid = pid
        os.write(self._tether, b".")  # a forked rank waits for this; later it would kill it
        with contextlib.suppress(ProcessLookupError):
            linux.kill_group_on_hangup(self._tethered, pid)
        for descriptor in self.descriptors:
            os.close(descriptor)

    def send(self, number: int, pythons: Sequence[int]) -> None:
        """`pythons` are the rank's Python processes: itself, or those that a wrapper started.

        Only Ctrl-C goes to the whole process group, as it would from a terminal. Other signals
        would kill the data loaders and the wrapper of a script that wants to save and go on.
        """
        leader = [self.pid] if self.running else []
        group = [-pid for pid in leader]
        if number == signal.SIGINT:
            targets = group or pythons
        elif number in (signal.SIGTERM, signal.SIGKILL):
            targets = list({*leader, *pythons}) if pythons else group
        else:
            targets = pythons or leader
        tree.send(targets, number)

    def drain(self) -> None:
        self.stdout.drain()
        self.stderr.drain()

    def close(self) -> None:
        self.drain()
        self.stdout.close()
        self.stderr.close()
        for descriptor in self._tether, *(() if self.pid else self.descriptors):
            os.close(descriptor)


def make_streams(context: Context, rank: int, local: int) -> list[Stream]:
    """Its stdout and its stderr."""
    return [
        Stream(
            context.loop,
            rank,
            number,
            outlet if context.spec.shows(rank, local, number) else None,
            context.logs,
        )
        for number, outlet in context.console.outlets.items()
    ]


def _locate(program: str, environ: Mapping[str, str]) -> str:
    """By the rank's PATH, which --env may have changed."""
    if os.sep in program:
        return program
    import shutil

    return shutil.which(program, path=environ.get("PATH")) or program
