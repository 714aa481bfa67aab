"""The agent's handle on the template: the process that imports modules once, and forks the ranks.

The template's own side is preload/server.py. The two are the same Python, and exchange marshal
data with descriptors attached.
"""

import marshal
import os
import socket
from collections.abc import Collection, Mapping, Sequence

from oarlock import limits
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.description import Caller
from oarlock.launcher.events import EventStream
from oarlock.launcher.ranks.connections import BOOTSTRAP_VARIABLE, bootstrap_variables
from oarlock.launcher.ranks.process import Process, ProcessFactory
from oarlock.launcher.ranks.rank import Rank
from oarlock.launcher.requests import StopRequest
from oarlock.launcher.round import Round


class Template:
    """It outlives attempts. Whenever it cannot serve, ranks start as fresh interpreters instead."""

    def __init__(
        self,
        loop: Loop,
        processes: ProcessFactory,
        events: EventStream,
        stop: StopRequest,
        caller: Caller | None,
    ) -> None:
        self._loop = loop
        self._processes = processes
        self._events = events
        self._stop = stop
        self._caller = caller
        self._process: Process | None = None
        self._made_for: Round | None = None
        self._varying: set[str] = set()
        self._restart_can_follow = False

    @property
    def pid(self) -> int | None:
        if self._process is None or not self._process.running:
            return None
        return self._process.pid

    def prepare(self, round: Round, first_rank: int, environ: Mapping[str, str]) -> None:
        """Start the template with the first rank's variables, and wait for its imports.

        A template that is running already is kept, unless the job's hosts have changed.
        """
        spec = round.spec
        # The attempt's number cannot tell this, because a change of hosts uses up no restart.
        self._restart_can_follow = round.restarts_used < spec.max_restarts
        if not spec.preload or (self._made_for and round.has_same_hosts(self._made_for)):
            return
        self.close()
        self._made_for = round
        self._varying = _varying_variables(round)

        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            theirs.set_inheritable(True)
            variables = bootstrap_variables(f"template:{theirs.fileno()}", environ)
            # What the imports print appears once, as the first rank's output.
            self._process = self._processes.new(spec, first_rank, local_rank=0)
            try:
                self._process.execute(spec.command, {**environ, **variables}, has_stdin=False)
            except OSError as error:
                self._give_up(limits.explain(error) or error.strerror)
                return
        path_and_argv = None
        if self._caller:
            path_and_argv = self._caller.path, self._caller.argv
        request = {
            "modules": spec.preload,
            "varying": self._varying,
            "caller": path_and_argv,
            # Restarts are never given back, so if this is false, it is for later attempts too.
            "restart_can_follow": self._restart_can_follow,
        }
        refusal = self._ask(request, (), spec.stall_timeout or spec.timeout)
        if refusal != "":
            self._give_up(refusal)

    def fork(
        self,
        rank: Rank,
        environ: Mapping[str, str],
        for_mpi: Collection[str],
        pmi: socket.socket | None,
        cpus: Collection[int],
    ) -> bool:
        """Start a rank's process. Return False if it must be started the usual way.

        `for_mpi` names further variables that differ from the template's. `pmi` becomes PMI_FD.
        The rank is bound to `cpus`, if there are any.
        """
        if self._process is None:
            return False
        variables = {name: environ.get(name) for name in {*self._varying, *for_mpi}}
        request = variables, environ[BOOTSTRAP_VARIABLE], self._restart_can_follow
        if rank.has_stdin:
            stdin = os.dup(0)
        else:
            stdin = os.open(os.devnull, os.O_RDONLY)
        descriptors = [stdin, *rank.process.descriptors]
        if pmi:
            descriptors.append(pmi.fileno())
        pid = self._ask(request, descriptors, None)
        os.close(stdin)
        if not isinstance(pid, int):
            self._give_up(pid)
            return False
        if cpus:
            os.sched_setaffinity(pid, cpus)  # The rank does nothing until it is adopted.
        rank.process.adopt(pid)
        return True

    def close(self) -> None:
        if self._process:
            self._process.close()
            self._process = None
            self._socket.close()

    def discard(self) -> None:
        """End the template, and have the next attempt start a new one."""
        self.close()
        self._made_for = None

    def _ask(self, request: object, descriptors: Sequence[int], timeout: float | None) -> object:
        """Return the template's answer, or None if there is none."""
        answers: list[bytes] = []

        def receive() -> None:
            try:
                answers.append(self._socket.recv(1 << 16))
            except OSError:
                answers.append(b"")

        try:
            socket.send_fds(self._socket, [marshal.dumps(request)], descriptors)  # type: ignore[arg-type]
        except OSError:
            return None
        self._loop.watch(self._socket.fileno(), receive)
        self._loop.run_until(lambda: answers or self._stop.signal, timeout)
        self._loop.unwatch(self._socket.fileno())
        if not answers or not answers[0]:
            return None
        return marshal.loads(answers[0])

    def _give_up(self, reason: object) -> None:
        self.close()
        if not self._stop.signal:
            reason = reason or "the process that imports has died or is stuck"
            self._events.say(f"cannot preload: {reason}. Starting fresh interpreters instead.")


def _varying_variables(round: Round) -> set[str]:
    """Return the names whose values differ between this host's ranks, or between attempts."""
    plans = round.plan()
    if round.spec.max_restarts or round.spec.cluster:
        plans += round._replace(number=round.number + 1).plan()
    environs = [plan.env for plan in plans]
    names = {name for environ in environs for name in environ}
    return {name for name in names if len({environ.get(name) for environ in environs}) > 1}
