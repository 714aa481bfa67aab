"""Runs a job on this host: attempt after attempt, obeying signals, to a report and an exit code."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from oarlock.env.ports import reserved
from oarlock.env.spec import make_spec
from oarlock.launcher.agent.attempt import Attempt
from oarlock.launcher.agent.signals import Signals
from oarlock.launcher.base import tree
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.cluster.peers import Peers, Round
from oarlock.launcher.context import Context, StopRequest
from oarlock.launcher.failure import report
from oarlock.launcher.failure.outcome import Decision, Failure, Outcome
from oarlock.launcher.jobs.control import Control
from oarlock.launcher.jobs.status import Status
from oarlock.launcher.output.console import Console
from oarlock.launcher.output.logs import Logs, prepare_logs
from oarlock.launcher.preload.template import Template
from oarlock.launcher.ranks.local import LocalRanks
from oarlock.launcher.spawn.agent_side import Caller, Origin, register_sources
from oarlock.rendezvous import protocol
from oarlock.text import counted

if TYPE_CHECKING:
    from oarlock.launcher.cluster.party import Party

_LAST_FLUSH = 2.0  # seconds that a job told to stop waits for slow readers of its output


def serve(
    flags: Sequence[tuple[str, str]],
    words: Sequence[str],
    folder: str,
    keeper: int,
    relayed: Collection[int],
    spawned_by: Sequence[Any] | None,
    posted: Sequence[Any] | None,
) -> int:
    """Check the job, then run it. `keeper` is the pipe that brings the signals in `relayed`."""
    origin = Origin(*spawned_by) if spawned_by else None
    with contextlib.ExitStack() as held:
        try:
            agent = Agent((flags, words), folder, origin, posted, held)
        except (ValueError, RuntimeError) as error:
            if origin and origin.channel is not None:
                os.write(origin.channel, protocol.encode_fields("refused", str(error)))
            else:
                print(f"oarlock: error: {error}", file=sys.stderr, flush=True)
            return 2
        agent.listen(keeper, relayed)
        return agent.run()


class Agent:
    def __init__(
        self,
        job: tuple[Sequence[tuple[str, str]], Sequence[str]],
        folder: str,
        origin: Origin | None,
        posted: Sequence[Any] | None,  # a posting's fields, and the pipe that it came by
        held: contextlib.ExitStack,
    ) -> None:
        self._loop = loop = Loop()
        self._orders = StopRequest()
        posting = None
        if posted:
            from oarlock.launcher.cluster.request import LaunchRequest

            posting = LaunchRequest(*posted[0])
        path, share = origin.path if origin else (), posting and posting.share(os.environ)
        self._spec = spec = make_spec(*job, os.environ, import_path=path, share=share)
        ports = held.enter_context(reserved(spec))
        host = spec.host.name if spec.cluster and not spec.is_remote_launcher else ""
        self._console = Console(loop, lambda: self._signals.obey(signal.SIGPIPE), host)
        self._logs = Logs(loop, prepare_logs(spec), self._console.say)
        context = Context(
            spec,
            ports,
            folder,
            loop,
            self._console,
            self._logs,
            self._orders,
            lambda *_: None,
            time.monotonic(),
            bool(posted),
            {},
        )
        self._signals: Signals = Signals(context)
        if posted:
            self._signals.follow(posted[1])
        self._caller = None
        if origin:
            register_sources(origin.sources)
        if origin and origin.channel is not None:
            self._caller = Caller(loop, origin.channel, self._signals.stop)
            context = context._replace(tell=self._caller.tell)
        self._command = [origin.title] if origin else spec.command
        self._party: Party | None = None
        if spec.cluster:
            from oarlock.launcher.cluster import party

            self._party = self._signals.party = party.Party(
                context, self._handlers(), job, origin, posting
            )
            context = self._party.context
        self._context = context
        self._template = Template(context, origin)
        self._attempt: Attempt | None = None
        self._status = Status(loop, spec.host.name, lambda: self._signals.suspended)
        self._keeper_pid = os.getppid()
        self._started = time.time()

    def listen(self, keeper: int, relayed: Collection[int]) -> None:
        loop = self._loop
        Control(loop, self._context.folder, {"status": self._describe, "stacks": self._stacks})
        loop.on_signal(signal.SIGCHLD, self._reap)
        self._signals.follow(keeper)
        self._signals.listen(relayed)

    def run(self) -> int:
        spec, party, earlier = self._spec, self._party, list[Failure]()
        if spec.log_dir and "log_dir" not in spec.sources:
            self._console.say(f"writing logs to {spec.log_dir}")
        verdict = Decision(None, True, 0, "", [])
        while verdict.again and not self._orders.stop:
            self._announce(verdict)
            earlier += [verdict.failure] if verdict.failure else []
            if not (peers := party.next_round() if party else self._alone(verdict.restarts)):
                verdict = verdict._replace(failure=party.failure if party else None)
                break
            self._spec = peers.round.spec
            self._attempt = Attempt(self._context._replace(spec=self._spec), self._template, peers)
            self._signals.attempt = self._attempt
            verdict = self._attempt.run()
        self._template.close()
        code = self._conclude(verdict, earlier, party.close() if party else 0)
        self._flush()
        if not code and self._orders.stop:
            return 128 + self._orders.stop
        return code or (os.EX_IOERR if self._console.lost_output else 0)

    @property
    def _crew(self) -> LocalRanks | None:
        return self._attempt.crew if self._attempt else None

    def _alone(self, restarts: int) -> Peers:
        spec = self._spec
        return Peers(
            Round(restarts, restarts, spec, [spec.host], self._context.ports), self._loop, {}
        )

    def _announce(self, verdict: Decision) -> None:
        """That another attempt follows."""
        if verdict.failure:
            spent = self._attempt and verdict.restarts > self._attempt.peers.round.restarts
            restart = f"restart {verdict.restarts} of {self._spec.max_restarts}"
            self._report(verdict.failure, restart if spent else "going on with the other hosts")
        elif verdict.regroup:
            self._context.announce(f"restarting the ranks, as {verdict.regroup}")

    def _conclude(self, verdict: Decision, earlier: list[Failure], otherwise: int) -> int:
        spec, failure, stop = self._spec, verdict.failure, self._orders.stop
        code = failure.exit_code if failure else 128 + stop if stop else otherwise
        status = "stopped" if stop and not failure else "failed" if code else "succeeded"
        attempts = self._attempt.number + 1 if self._attempt else 0
        outcome = Outcome(
            spec.job_id, status, code, attempts, verdict.returncodes, failure, earlier
        )
        if (
            spec.log_dir
            and not self._context.posted
            and (attempts or not spec.cluster or spec.is_remote_launcher)
        ):
            self._logs.write_outcome(spec.log_dir, outcome.to_json())
        if self._caller:  # which makes an exception of a failure
            self._caller.tell("outcome", outcome.to_plain())
        elif failure and not attempts:
            self._console.say(f"error: {failure.summary}")
        elif failure:
            self._report(failure, f"exit code {code}")
        return code

    def _report(self, failure: Failure, ending: str) -> None:
        if not self._context.posted:
            self._console.show(partial(report.render, failure, self._spec.job_id, ending))

    def _flush(self) -> None:
        self._console.freeze(True)
        writers = [self._logs.writer, *(outlet.writer for outlet in self._console.outlets.values())]
        writers += [self._caller.writer] if self._caller else []

        def flushed() -> bool:
            busy = [writer for writer in writers if not writer.idle]
            for writer in busy:
                writer.wake_when_idle()
            return not busy

        for _ in range(2):  # a write that fails has something to say too
            self._loop.run_until(lambda: flushed() or self._orders.stop)
            self._loop.turn(0)
        self._loop.run_until(flushed, _LAST_FLUSH)

    def _reap(self) -> None:
        if self._crew:
            self._crew.reap()
        for pid, code in () if self._crew else tree.reap():
            self._context.helpers.pop(pid, lambda _: None)(code)

    def _describe(self, reply: Callable[[Any], None]) -> None:
        def finish(others: list[list[dict[str, Any]]]) -> None:
            ranks = [rank for part in (self._status.of(self._crew), *others) for rank in part]
            reply(
                {
                    "job_id": self._spec.job_id,
                    "instance": (self._party and self._party.instance) or self._context.folder,
                    "pid": self._keeper_pid,
                    "host": self._spec.host.name,
                    "command": self._command,
                    "started": self._started,
                    "attempt": self._attempt.number if self._attempt else 0,
                    "ranks": sorted(ranks, key=lambda rank: rank["rank"]),
                }
            )

        self._attempt.peers.gather(finish, "status") if self._attempt else finish([])

    def _stacks(self, reply: Callable[[Any], None]) -> None:
        self._crew.collect_stacks(None, reply) if self._crew else reply("no rank has started yet")

    def _handlers(self) -> dict[str, Callable[..., None]]:
        """For what other agents and the hub may ask or say."""

        def dumps(answer: Callable[[Any], None], ranks: list[int] | None) -> None:
            self._crew.collect_dumps(answer, ranks) if self._crew else answer({})

        def growing(count: int) -> None:
            if attempt := self._attempt:
                newcomers = f"{counted(count, 'host')} {'is' if count == 1 else 'are'}"
                attempt.peers.grow(newcomers, attempt.stopping or bool(attempt.crew.first_finish))

        return {
            "status": lambda answer: self._status.measured(self._crew, answer),
            "dumps": dumps,
            "quiet": lambda answer: answer(
                self._attempt.limits.quiet_for() if self._attempt else 0
            ),
            "late": lambda *note: self._crew.warn(*note) if self._crew else None,
            "growing": growing,
            "signal": self._signals.obey,
        }
