"""The agent's handle on the template process."""

import marshal
import os
import socket
from collections.abc import Mapping, Sequence

from oarlock.launcher.cluster.peers import Round
from oarlock.launcher.context import Context
from oarlock.launcher.ranks.connections import BOOTSTRAP_VARIABLE, bootstrap_variables
from oarlock.launcher.ranks.rank import Rank, make_streams
from oarlock.launcher.spawn.agent_side import Origin


class Template:
    """Whenever it cannot serve, it says why, and ranks start as fresh interpreters instead."""

    def __init__(self, context: Context, origin: Origin | None) -> None:
        self._context = context
        self._caller = origin and (origin.path, origin.argv)
        self._process: Rank | None = None
        self._made_for: object = None
        self._varying: set[str] = set()
        self._restart_can_follow = False

    @property
    def pid(self) -> int:
        return self._process.pid if self._process and self._process.running else 0

    def on_exit(self) -> None:
        """Whoever next asks it for something finds out, and says so."""
        if self._process:
            self._process.evidence.returncode = 1

    def prepare(self, environ: Mapping[str, str], round: Round) -> None:
        """Start it with the first rank's variables, and wait until it has imported everything.

        It serves until the job's hosts change.
        """
        spec = self._context.spec
        # The attempt's number cannot tell this, because a change of hosts uses up no restart.
        self._restart_can_follow = round.restarts < spec.max_restarts
        if self._made_for == (round.members, round.ports) or not spec.preload:
            return
        self.close()
        self._made_for = round.members, round.ports
        attempts = range(
            round.number, round.number + (2 if spec.max_restarts or spec.cluster else 1)
        )
        ranks = [rank for number in attempts for rank in round.plan(number)]
        planned = [rank.env for rank in ranks]
        names = {name for env in planned for name in env}
        self._varying = {
            k for k in names if any(env.get(k) != planned[0].get(k) for env in planned)
        }

        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            theirs.set_inheritable(True)
            address = f"template:{theirs.fileno()}"
            # What the imports print appears once, as rank 0's.
            self._process = Rank(-1, *make_streams(self._context, ranks[0].rank, 0))
            self._process.execute(
                spec.command, {**environ, **bootstrap_variables(address, environ)}
            )
        request = {
            "modules": spec.preload,
            "varying": self._varying,
            "caller": self._caller,
            # Restarts are never given back, so if this is false, it is for later attempts too.
            "restart_can_follow": self._restart_can_follow,
        }
        if (refusal := self._ask(request, (), spec.stall_timeout or spec.timeout)) != "":
            self._give_up(refusal)

    def fork(self, rank: Rank, environ: Mapping[str, str]) -> bool:
        """False if the rank must be started the usual way."""
        if not self._process:
            return False
        variables = {name: environ.get(name) for name in self._varying}
        request = variables, environ[BOOTSTRAP_VARIABLE], self._restart_can_follow
        stdin = os.dup(0) if rank.reads_stdin else os.open(os.devnull, os.O_RDONLY)
        pid = self._ask(request, (stdin, *rank.descriptors), None)
        os.close(stdin)
        if not isinstance(pid, int):
            self._give_up(None)
            return False
        rank.adopt(pid)
        return True

    def close(self) -> None:
        if self._process:
            self._process.close()  # which kills it
            self._process = None
            self._socket.close()

    def _ask(self, request: object, descriptors: Sequence[int], timeout: float | None) -> object:
        """None if there is no answer."""
        loop, answers = self._context.loop, list[bytes]()

        def receive() -> None:
            try:
                answers.append(self._socket.recv(1 << 16))
            except OSError:
                answers.append(b"")

        try:
            socket.send_fds(self._socket, [marshal.dumps(request)], descriptors)  # type: ignore[arg-type]
        except OSError:
            return None
        loop.watch(self._socket.fileno(), receive)
        loop.run_until(lambda: answers or self._context.orders.stop, timeout)
        loop.unwatch(self._socket.fileno())
        return marshal.loads(answers[0]) if answers and answers[0] else None

    def _give_up(self, reason: object) -> None:
        self.close()
        if not self._context.orders.stop:
            self._context.console.say(
                f"cannot preload: {reason or 'the process that imports has died or is stuck'}. "
                "Starting fresh interpreters instead."
            )
