"""Runs a job on this host: attempt after attempt, obeying signals, to a report and an exit code."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

from oarlock.env.plan import numbering
from oarlock.env.ports import Ports, reserved
from oarlock.env.spec import Spec, make_spec
from oarlock.launcher import report, tree
from oarlock.launcher.attempt import Attempt
from oarlock.launcher.caller import Caller, Origin
from oarlock.launcher.context import Context, Orders
from oarlock.launcher.control import Control
from oarlock.launcher.loop import Loop
from oarlock.launcher.outcome import Failure, Outcome
from oarlock.launcher.output.console import Console
from oarlock.launcher.output.logs import LogFile, Logs, open_logs
from oarlock.launcher.preload.template import Template
from oarlock.launcher.rank import Rank
from oarlock.rendezvous import protocol

_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)
_ENDING = (signal.SIGTERM, signal.SIGHUP)

_NOT_WORTH_A_RESTART = ("start", "debugger", "forwarded-signal", "time-limit")
_LAST_FLUSH = 2.0  # seconds that a job told to stop waits for slow readers of its output


def serve(
    flags: Iterable[tuple[str, str]],
    words: Sequence[str],
    folder: str,
    keeper: int,
    relayed: Collection[int],
    spawned_by: Sequence[Any] | None,
) -> int:
    """Check the job, then run it. `keeper` is the pipe that brings the signals in `relayed`."""
    origin = Origin(*spawned_by) if spawned_by else None
    with contextlib.ExitStack() as held:
        try:
            spec = make_spec(flags, words, os.environ, import_path=origin.path if origin else ())
            ports = held.enter_context(reserved(spec))
            files = open_logs(spec)
        except (ValueError, RuntimeError) as error:
            if origin:
                os.write(origin.channel, protocol.encode("refused", str(error)))
            else:
                print(f"oarlock: error: {error}", file=sys.stderr, flush=True)
            return 2
        return Agent(spec, ports, files, folder, keeper, relayed, origin).run()


class Agent:
    def __init__(
        self,
        spec: Spec,
        ports: Ports,
        files: dict[int, LogFile],
        folder: str,
        keeper: int,
        relayed: Collection[int],
        origin: Origin | None,
    ) -> None:
        self._spec = spec
        self._loop = loop = Loop()
        self._orders = Orders()
        self._console = Console(loop, partial(self._obey, signal.SIGPIPE))
        self._logs = Logs(loop, files, self._console.say)
        self._caller = origin and Caller(loop, origin, self._stop)
        self._command = [origin.title] if origin else spec.command
        tell = self._caller.tell if self._caller else lambda *_: None
        self._context = Context(
            spec,
            ports,
            folder,
            loop,
            self._console,
            self._logs,
            self._orders,
            tell,
            time.monotonic(),
        )
        self._template = Template(self._context, origin)
        self._attempt = Attempt(self._context, self._template, 0)
        self._interrupts = 0
        self._keeper_pid = os.getppid()
        self._started = time.time()
        self._suspended = False
        Control(loop, folder, {"status": self._status, "stacks": self._stacks})
        loop.watch(keeper, partial(self._on_keeper, keeper))
        loop.on_signal(signal.SIGCHLD, lambda: self._attempt.crew.reap())
        for number in relayed:
            # Schedulers signal every process. Only asking to end is harmless when it comes twice.
            loop.on_signal(
                number, partial(self._obey, number) if number in _ENDING else lambda: None
            )
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def run(self) -> int:
        spec, earlier = self._spec, []
        if spec.log_dir and "log_dir" not in spec.sources:
            self._console.say(f"writing logs to {spec.log_dir}")
        while (failure := self._attempt.run()) and self._may_restart(failure):
            earlier.append(failure)
            self._report(failure, f"restart {len(earlier)} of {spec.max_restarts}")
            for rank in self._attempt.crew.ranks:
                self._logs.write(rank, b"--- oarlock: attempt %d ---\n" % len(earlier))
            self._attempt = Attempt(self._context, self._template, len(earlier))

        self._template.close()
        stop = self._orders.stop
        code = failure.exit_code if failure else 128 + stop if stop else 0
        ranks = self._attempt.crew.ranks
        returncodes = [
            ranks[n].evidence.returncode if n in ranks else None for n in numbering([spec.host])[0]
        ]
        status = "failed" if failure else "stopped" if stop else "succeeded"
        outcome = Outcome(
            spec.job_id, status, code, len(earlier) + 1, returncodes, failure, earlier
        )
        if spec.log_dir:
            self._logs.write_outcome(spec.log_dir, outcome.to_json())
        if self._caller:  # which makes an exception of a failure
            self._caller.tell("outcome", outcome.to_plain())
        elif failure:
            self._report(failure, f"exit code {code}")
        self._flush()
        if not code and self._orders.stop:
            return 128 + self._orders.stop
        return code or (os.EX_IOERR if self._console.lost_output else 0)

    def _may_restart(self, failure: Failure) -> bool:
        allowed = self._attempt.number < self._spec.max_restarts and not self._orders.stop
        return allowed and failure.kind not in _NOT_WORTH_A_RESTART

    def _report(self, failure: Failure, ending: str) -> None:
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

    def _on_keeper(self, keeper: int) -> None:
        numbers = os.read(keeper, 64)
        if not numbers:
            self._loop.unwatch(keeper)
        for number in numbers or [signal.SIGKILL]:
            self._obey(number)

    def _obey(self, number: int) -> None:
        crew, orders = self._attempt.crew, self._orders
        if number in _FORWARDED:
            for rank in crew.running.values():
                rank.evidence.forwarded = number
                crew.send(rank, number)
        elif number in (signal.SIGTSTP, signal.SIGCONT):
            self._suspend(number == signal.SIGTSTP)
        elif number == signal.SIGINT and crew.debugging.holder and not self._attempt.stopping:
            tree.send([crew.debugging.holder.pid], number)  # it only clears the prompt's line
        else:
            # Counted here, because spawn()'s caller may pass on the same Ctrl-C that we got.
            self._interrupts += number in (signal.SIGINT, signal.SIGQUIT)
            again = self._interrupts > 1 or (self._attempt.stopping and orders.stop != number)
            if again and number in (signal.SIGINT, signal.SIGQUIT):
                orders.kill = True
            elif number == signal.SIGINT and not orders.stop:
                self._console.say("interrupted; Ctrl-C again kills the ranks")
            elif number not in (signal.SIGPIPE, signal.SIGKILL) and not orders.stop:
                self._console.say(f"stopping the job on {signal.Signals(number).name}")
            self._stop(number)

    def _stop(self, number: int) -> None:
        self._suspend(False)
        self._orders.kill |= number == signal.SIGKILL
        self._orders.stop = self._orders.stop or number

    def _suspend(self, suspended: bool) -> None:
        if suspended != self._suspended:
            self._suspended = suspended
            self._loop.clock.set_paused("suspended", suspended)
            self._console.freeze(suspended)
            tree.send(tree.descendants(), signal.SIGSTOP if suspended else signal.SIGCONT)

    def _status(self, reply: Callable[[Any], None]) -> None:
        reply(
            {
                "job_id": self._spec.job_id,
                "pid": self._keeper_pid,
                "host": self._spec.host.name,
                "command": self._command,
                "started": self._started,
                "attempt": self._attempt.number,
                "ranks": [self._rank_status(rank) for rank in self._attempt.crew.ranks.values()],
            }
        )

    def _rank_status(self, rank: Rank) -> dict[str, Any]:
        debugging, evidence = self._attempt.crew.debugging, rank.evidence
        at_prompt = any(
            probe and probe.rank == rank.number for probe in (debugging.holder, *debugging.queue)
        )
        states = {
            "failed": evidence.failed,
            "exited": not rank.running,
            "suspended": self._suspended,
            "stopping": evidence.signalled,
            "debugging": at_prompt,
            "waiting": rank.waiting,
            "running": True,
        }
        latest = max(rank.stdout, rank.stderr, key=lambda stream: stream.active_at)
        return {
            "rank": rank.number,
            "pid": rank.pid,
            "state": next(state for state, holds in states.items() if holds),
            "returncode": evidence.returncode,
            "last_line": "".join(latest.recent()[-1:]),
            "collective": rank.waiting and rank.waiting.call,
            "waiting_for": rank.waiting.ranks if rank.waiting else [],
        }

    def _stacks(self, reply: Callable[[Any], None]) -> None:
        crew = self._attempt.crew
        crew.collect_stacks(sorted(rank.number for rank in crew.running.values()), reply)
