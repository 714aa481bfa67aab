"""One attempt from beginning to end: start, supervise, stop, sweep, and say what went wrong."""

import errno
import signal
import time
from collections.abc import Callable

from oarlock import linux
from oarlock.env.rank_id import name_ranks
from oarlock.env.spec import STDERR
from oarlock.launcher.agent.timeouts import Timeouts
from oarlock.launcher.base import tree
from oarlock.launcher.cluster.peers import Peers
from oarlock.launcher.context import Context
from oarlock.launcher.failure import blame
from oarlock.launcher.failure.outcome import Decision, Failure
from oarlock.launcher.failure.policy import decide
from oarlock.launcher.output.lines import Block
from oarlock.launcher.preload.template import Template
from oarlock.launcher.ranks.local import LONGEST_WAIT, LocalRanks
from oarlock.launcher.ranks.rank import Rank
from oarlock.rendezvous.protocol import ALL
from oarlock.text import counted

_NOTICE = 0.25  # for a process to notice by itself that another has gone
_STDERR_LINES = 12
_START_HINTS = {
    errno.ENOEXEC: "a script needs a first line such as #!/bin/sh",
    errno.ENOENT: "check its #! line, which must not end in a Windows line break",
    errno.EAGAIN: "raise the limit on processes (ulimit -u), or start fewer ranks",
    errno.E2BIG: "shorten its arguments or its environment",
}


class Attempt:
    def __init__(self, context: Context, template: Template, peers: Peers) -> None:
        self.number = peers.round.number
        self.crew = LocalRanks(context, template, peers)
        self.limits = Timeouts(context, self.crew, peers)
        self.peers = peers
        self.stopping = False
        self._template = template
        self._context = context
        self._spec, self._loop, self._orders = context.spec, context.loop, context.orders
        self._say = context.console.say
        self._oom_kills = linux.oom_kills()

    def run(self) -> Decision:
        crew, peers = self.crew, self.peers
        failure = self._start() or self._supervise()
        if failure and failure.kind == "start" and peers.withdraw:
            peers.withdraw(f"has left ({failure.summary})")
        blamed = peers.leads and not failure and self._has_failure
        silent = self._await_cause() if blamed else None
        if peers.leads and (failure or blamed):
            peers.tell(ALL, "halt")
        self._stop(
            failed=bool(failure or crew.has_failure or blamed or peers.halted or peers.losses)
        )
        crew.close()
        peers.send_results([self._sealed(rank) for rank in crew.ranks.values()], failure)
        self._loop.run_until(
            lambda: peers.verdict or (peers.leads and peers.have_ended) or self._orders.kill
        )
        if not peers.verdict:
            peers.publish(decide(peers, crew.evidence(), failure, self._orders.stop, silent))
        assert peers.verdict
        self._show_other_errors(peers.verdict.failure)
        return peers.verdict

    @property
    def _has_failure(self) -> bool:
        return self.crew.has_failure or self.peers.has_failure

    @property
    def _is_over(self) -> bool:
        """For a reason other than a rank's failure. The leader stays until all hosts are done."""
        peers = self.peers
        done = not self.crew.running and (peers.have_ended or not peers.leads)
        return done or bool(self._orders.stop or peers.halted or peers.regroup or peers.losses)

    def _start(self) -> Failure | None:
        spec, crew, peers = self._spec, self.crew, self.peers
        self._context.tell("attempt", self.number)
        ranks = peers.round.plan(self.number)
        try:
            self._context.logs.begin(spec, [rank.rank for rank in ranks], self.number)
        except ValueError as error:
            return Failure("start", f"{spec.host.name} {error}", 2)
        if ranks:
            self._template.prepare(crew.environment(ranks[0]), peers.round)
        self.limits = Timeouts(self._context, crew, peers)  # preloading is no stall
        for count, rank in enumerate(ranks, 1):
            if self._orders.stop or crew.has_failure or peers.halted or peers.losses:
                return None
            try:
                crew.start(rank)
            except OSError as error:
                hint = _START_HINTS.get(error.errno or 0, "check that it runs on its own")
                where = f" on {spec.host.name}" if spec.cluster else ""
                summary = f"cannot run {spec.command[0]}{where} ({error.strerror}); {hint}"
                return Failure("start", summary, 126)
            if count % 8 == 0:  # starting hundreds takes long enough to matter for Ctrl-C
                self._loop.turn(0)
        return None

    def _supervise(self) -> Failure | None:
        """Returns when there is reason to stop; with a failure if that is no rank's."""
        peers, limits = self.peers, self.limits

        def over() -> object:
            return self._is_over or (peers.leads and (self._has_failure or peers.failures))

        def watch(until: Callable[[], object]) -> Failure | None:
            while not self._loop.run_until(until, limits.time_left()):
                if hang := limits.passed():
                    return hang
            return None

        # The first rank to finish brings a new deadline.
        hang = watch(lambda: over() or limits.first_finish) or watch(over)
        return hang or next(iter(peers.failures), None)

    def _await_cause(self) -> str:
        """If only victims have failed so far, let the culprit show itself.

        Returns the stacks of those that stay silent, if the blame lies with one of them.
        """
        crew = self.crew
        crew.debugging.cancel()
        self._loop.run_until(
            lambda: self._is_over or blame.find_culprit(crew.evidence()).certain,
            min(self._spec.grace / 2, LONGEST_WAIT),
        )
        culprit, collective_error, certain = blame.find_culprit(crew.evidence())
        suspects = (
            [culprit]
            if certain or (collective_error and collective_error.call)
            else crew.evidence()
        )
        return crew.stacks(
            [rank.rank for rank in suspects if rank.is_silent and not self.peers.losses]
        )

    def _stop(self, *, failed: bool) -> None:
        crew, orders = self.crew, self._orders
        stop = orders.stop or (signal.SIGTERM if self.peers.regroup else 0)
        crew.debugging.cancel()
        self.stopping = True
        began = time.monotonic()

        def ended_by(seconds: float) -> bool:
            left = seconds - self._loop.clock.since(began)
            return self._loop.run_until(
                lambda: orders.kill or not (crew.running or len(crew.probes)), left
            )

        if failed:
            # Those that are on their way out get time for their exit hooks and error handlers.
            self._signal(
                signal.SIGTERM, lambda r: _is_leaving(r) or crew.rendezvous.has_joined(r.number)
            )
            ended_by(min(_NOTICE, crew.linger))
            self._signal(signal.SIGTERM, _is_leaving)
            if not ended_by(min(1, crew.linger)):
                self._say("a rank has failed; stopping the job (Ctrl-C kills it at once)")
            ended_by(crew.linger)
            self._signal(signal.SIGTERM)
        elif stop and not orders.kill:
            if stop == signal.SIGQUIT and not self._spec.cluster:
                self._say(f"stacks at SIGQUIT:\n{crew.stacks()}")
            # Trainers may need the servers for a last save. Those end by themselves afterwards.
            self._signal(signal.SIGINT if stop == signal.SIGINT else signal.SIGTERM, _is_server)
            self._outlast_trainers(began)
        if (failed or stop) and not ended_by(self._spec.grace):
            late = name_ranks(rank.number for rank in crew.ranks.values() if crew.is_alive(rank))
            self._say(f"killing {late}, still running after --grace {self._spec.grace:g}")
        if failed or stop:
            for rank in filter(crew.is_alive, crew.ranks.values()):
                rank.evidence.signalled = True
                crew.send(rank, signal.SIGKILL)
        elif crew.ranks:  # helpers follow them out
            self._loop.run_until(lambda: not crew.has_leftovers(), tree.PATIENCE)
        # A wrapper may die of SIGTERM at once, while the program behind it is still saving.
        saving = stop == signal.SIGTERM and not orders.kill
        if crew.ranks:  # a front's children are its engine's
            self._sweep(self._spec.grace - self._loop.clock.since(began) if saving else 0)
        if crew.strays_ended and not failed and not stop:
            self._say(
                f"ended {counted(crew.strays_ended, 'background task')} that the ranks left running"
            )

    def _outlast_trainers(self, began: float) -> None:
        crew = self.crew
        trainers = [rank for rank in crew.ranks.values() if not _is_server(rank)]
        if len(trainers) < len(crew.ranks) and not self._spec.cluster:  # else some are elsewhere
            self._loop.run_until(
                lambda: self._orders.kill or not any(map(crew.is_alive, trainers)),
                self._spec.grace - self._loop.clock.since(began),
            )
            self._loop.run_until(lambda: not crew.running, _NOTICE)
            self._signal(signal.SIGTERM)

    def _signal(self, number: int, spare: Callable[[Rank], bool] = lambda _: False) -> None:
        self.crew.reap()  # one that has just died must not count as stopped by us
        for rank in self.crew.ranks.values():
            if not rank.evidence.signalled and self.crew.is_alive(rank) and not spare(rank):
                rank.evidence.signalled = True
                self.crew.send(rank, number)
                self.crew.send(rank, signal.SIGCONT)

    def _sweep(self, patience: float) -> None:
        killing = self._orders.kill

        def gone_within(seconds: float) -> bool:
            hurry = seconds > tree.PATIENCE and not killing
            self._loop.run_until(
                lambda: not self.crew.has_leftovers() or (hurry and self._orders.kill), seconds
            )
            return not self.crew.has_leftovers()

        if survivors := tree.end(gone_within, max(patience, tree.PATIENCE), self.crew.is_template):
            self._say(
                f"even SIGKILL did not end pid {', '.join(map(str, survivors))}; "
                "is a disk or a device stuck?"
            )

    def _sealed(self, rank: Rank) -> blame.Evidence:
        evidence = rank.evidence
        evidence.host, evidence.log = self._spec.host.name, self._context.logs.path(rank.number)
        if evidence.returncode or evidence.trouble_at:
            evidence.stderr = rank.stderr.recent()[-_STDERR_LINES:]
            evidence.out_of_memory = evidence.failed and linux.oom_kills() > self._oom_kills
        return evidence

    def _show_other_errors(self, failure: Failure | None) -> None:
        """Each different traceback once, except the one that the report is about to show."""
        culprit = self.crew.held.get(failure.rank) if failure and failure.rank is not None else None
        seen = {culprit.traceback} if culprit else set()
        for number, raised in sorted(self.crew.held.items()):
            if raised.traceback not in seen:
                seen.add(raised.traceback)
                text = raised.traceback.encode()  # whatever --show-ranks says
                self._context.console.outlets[STDERR].write_lines(number, Block(text, text))


def _is_server(rank: Rank) -> bool:
    return rank.id.is_server


def _is_leaving(rank: Rank) -> bool:
    evidence = rank.evidence
    needs_the_lost = rank.waiting and rank.waiting.ranks
    return bool(evidence.trouble_at or evidence.collective_error or needs_the_lost)
