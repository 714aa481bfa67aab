"""One attempt from beginning to end: start, supervise, stop, sweep, and say what went wrong."""

import errno
import signal
import time
from collections.abc import Callable

from oarlock import linux
from oarlock.env.plan import plan
from oarlock.env.spec import STDERR
from oarlock.launcher import blame, tree
from oarlock.launcher.context import Context
from oarlock.launcher.crew import LONGEST_WAIT, Crew
from oarlock.launcher.outcome import Failure
from oarlock.launcher.output.lines import Block
from oarlock.launcher.preload.template import Template
from oarlock.launcher.rank import Rank
from oarlock.text import counted, duration, name_ranks

_TIMED_OUT = 124  # as from timeout(1)
_NOTICE = 0.25  # for a process to notice by itself that another has gone
_STDERR_LINES = 12
_START_HINTS = {
    errno.ENOEXEC: "a script needs a first line such as #!/bin/sh",
    errno.ENOENT: "check its #! line, which must not end in a Windows line break",
    errno.EAGAIN: "raise the limit on processes (ulimit -u), or start fewer ranks",
    errno.E2BIG: "shorten its arguments or its environment",
}


class Attempt:
    def __init__(self, context: Context, template: Template, number: int) -> None:
        self.number = number
        self.crew = Crew(context, template)
        self._template = template
        self.stopping = False
        self._context = context
        self._spec, self._loop, self._orders = context.spec, context.loop, context.orders
        self._say = context.console.say
        self._oom_kills = linux.oom_kills()
        self._started_at = time.monotonic()

    def run(self) -> Failure | None:
        failure = self._start() or self._supervise()
        blamed = not failure and self.crew.has_failure
        silent = self._await_cause() if blamed else ""
        self._stop(failed=bool(failure or blamed))
        self.crew.close()
        if blamed:
            failure = self._explain(silent)
        self._show_other_errors(failure)
        if failure:
            failure.attempt = self.number
        return failure

    def stacks(self) -> str:
        """Those of all running ranks."""
        return self._stacks_of([rank.number for rank in self.crew.running.values()])

    def _start(self) -> Failure | None:
        spec, crew = self._spec, self.crew
        self._context.tell("attempt", self.number)
        ranks = plan(spec, [spec.host], self._context.ports, self.number)
        self._template.prepare(crew.environment(ranks[0]))
        self._started_at = time.monotonic()
        for count, rank in enumerate(ranks, 1):
            if self._orders.stop or crew.has_failure:
                return None
            try:
                crew.start(rank)
            except OSError as error:
                hint = _START_HINTS.get(error.errno or 0, "check that it runs on its own")
                return Failure(
                    "start", f"cannot run {spec.command[0]} ({error.strerror}); {hint}", 126
                )
            if count % 8 == 0:  # starting hundreds takes long enough to matter for Ctrl-C
                self._loop.turn(0)
        return None

    def _supervise(self) -> Failure | None:
        """Returns when there is reason to stop; with a failure if that is a hang."""
        crew = self.crew

        def over() -> bool:
            return not crew.running or crew.has_failure or bool(self._orders.stop)

        def watch(until: Callable[[], object]) -> Failure | None:
            while not until():
                left, kind, summary = min(self._deadlines(), default=(None, "", ""))
                if left is not None and left <= 0:
                    stuck = sorted(rank.number for rank in crew.running.values())
                    return Failure(kind, summary, _TIMED_OUT, detail=self.stacks(), stopped=stuck)
                self._loop.run_until(until, left)
            return None

        # The first rank to finish brings a new deadline.
        return watch(lambda: over() or crew.first_finish) or watch(over)

    def _deadlines(self) -> list[tuple[float, str, str]]:
        """For each limit on a hang: the time left, its name, and what to say once that is up."""
        since, crew, found = self._loop.clock.since, self.crew, []
        if limit := self._spec.timeout:
            summary = f"the job still ran after {duration(limit)} (--timeout)"
            found.append((limit - since(self._context.started_at), "time-limit", summary))
        if limit := self._spec.stall_timeout:
            streams = (each for rank in crew.ranks.values() for each in (rank.stdout, rank.stderr))
            quiet = since(max(self._started_at, *(stream.active_at for stream in streams)))
            found.append(
                (
                    limit - quiet,
                    "stall",
                    f"no rank wrote anything for {duration(limit)} (--stall-timeout)",
                )
            )
        if (limit := self._spec.exit_timeout) and crew.first_finish:
            late = name_ranks(rank.number for rank in crew.running.values())
            summary = (
                f"{late} still ran {duration(limit)} after the first had finished (--exit-timeout)"
            )
            found.append((limit - since(crew.first_finish), "exit-timeout", summary))
        return found

    def _await_cause(self) -> str:
        """If only victims have failed so far, let the culprit show itself.

        Returns the stacks of those that stay silent, if the blame lies with one of them.
        """

        def verdict() -> blame.Verdict:
            return blame.find_culprit(self._evidence())

        self.crew.debugging.cancel()
        self._loop.run_until(
            lambda: verdict().certain or not self.crew.running or self._orders.stop,
            min(self._spec.grace / 2, LONGEST_WAIT),
        )
        culprit, complaint, certain = verdict()
        suspects = [culprit] if certain or (complaint and complaint.call) else self._evidence()
        return self._stacks_of([rank.rank for rank in suspects if rank.is_silent])

    def _stop(self, *, failed: bool) -> None:
        crew, orders = self.crew, self._orders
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
                signal.SIGTERM, lambda r: _is_leaving(r) or crew.rendezvous.has_member(r.number)
            )
            ended_by(min(_NOTICE, crew.linger))
            self._signal(signal.SIGTERM, _is_leaving)
            if not ended_by(min(1, crew.linger)):
                self._say("a rank has failed; stopping the job (Ctrl-C kills it at once)")
            ended_by(crew.linger)
            self._signal(signal.SIGTERM)
        elif orders.stop and not orders.kill:
            if orders.stop == signal.SIGQUIT:
                self._say(f"stacks at SIGQUIT:\n{self.stacks()}")
            self._signal(signal.SIGINT if orders.stop == signal.SIGINT else signal.SIGTERM)
        if (failed or orders.stop) and not ended_by(self._spec.grace):
            late = name_ranks(rank.number for rank in crew.ranks.values() if crew.is_alive(rank))
            self._say(f"killing {late}, still running after --grace {self._spec.grace:g}")
        if failed or orders.stop:
            for rank in filter(crew.is_alive, crew.ranks.values()):
                rank.evidence.signalled = True
                crew.send(rank, signal.SIGKILL)
        else:
            self._loop.run_until(lambda: not crew.has_leftovers(), _NOTICE)  # helpers follow it out
        # A wrapper may die of SIGTERM at once, while the program behind it is still saving.
        saving = orders.stop == signal.SIGTERM and not orders.kill
        self._sweep(self._spec.grace - self._loop.clock.since(began) if saving else 0)
        if crew.strays_ended and not failed and not orders.stop:
            self._say(
                f"ended {counted(crew.strays_ended, 'background task')} that the ranks left running"
            )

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

    def _explain(self, silent: str) -> Failure | None:
        failure = blame.explain(self._evidence(), linux.oom_kills() > self._oom_kills)
        assert failure.rank is not None
        rank = self.crew.ranks[failure.rank]
        if self._orders.stop and rank.evidence.returncode == -self._orders.stop:
            return None  # a scheduler signalled every process, and this one was the quickest
        failure.host, failure.log = self._spec.host.name, self._context.logs.path(rank.number)
        parts = [failure.detail.rstrip("\n"), f"Still running:\n{silent}" if silent else ""]
        explained = silent or (failure.detail and not rank.evidence.earlier)
        if (
            not explained
            and failure.kind not in ("debugger", "early-exit")
            and (last := rank.stderr.recent())
        ):
            quoted = (f"  {line}" for line in last[-_STDERR_LINES:])
            parts += ["Its last lines on stderr:", *quoted]
        failure.detail = "\n".join(filter(None, parts))
        return failure

    def _show_other_errors(self, failure: Failure | None) -> None:
        """Each different traceback once, except the one that the report is about to show."""
        culprit = self.crew.held.get(failure.rank) if failure and failure.rank is not None else None
        seen = {culprit.traceback} if culprit else set()
        for number, raised in sorted(self.crew.held.items()):
            if raised.traceback not in seen:
                seen.add(raised.traceback)
                text = raised.traceback.encode()  # whatever --show-ranks says
                self._context.console.outlets[STDERR].write_lines(number, Block(text, text))

    def _evidence(self) -> list[blame.Evidence]:
        return [rank.evidence for rank in self.crew.ranks.values()]

    def _stacks_of(self, ranks: list[int]) -> str:
        found: list[str] = []
        self.crew.collect_stacks(sorted(ranks), found.append)
        self._loop.run_until(lambda: found or self._orders.kill)
        return "".join(found)


def _is_leaving(rank: Rank) -> bool:
    evidence = rank.evidence
    needs_the_lost = rank.waiting and rank.waiting.ranks
    return bool(evidence.trouble_at or evidence.complaint or needs_the_lost)
