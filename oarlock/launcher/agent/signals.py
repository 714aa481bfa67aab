"""What each signal to the launcher does to its job."""

import os
import signal
import time
from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING

from oarlock.launcher.agent.attempt import Attempt
from oarlock.launcher.base import tree
from oarlock.launcher.context import Context

if TYPE_CHECKING:
    from oarlock.launcher.cluster.party import Party

_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)
_ENDING = (signal.SIGTERM, signal.SIGHUP)
_INTERRUPTING = (signal.SIGINT, signal.SIGQUIT)
_SAME_SIGNAL = 0.1  # seconds within which SLURM has signalled all processes of a step


class Signals:
    def __init__(self, context: Context) -> None:
        self.attempt: Attempt | None = None
        self.party: Party | None = None
        self.suspended = False
        self._context, self._loop, self._orders = context, context.loop, context.orders
        self._interrupts = 0
        self._direct: dict[int, float] = {}  # when each last came to the agent itself

    def listen(self, relayed: Collection[int]) -> None:
        for number in relayed:
            self._loop.on_signal(number, partial(self._on_direct, number))
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def follow(self, pipe: int) -> None:
        """It brings signals' numbers. Its end means that whoever held it has been killed."""

        def read() -> None:
            if not (numbers := os.read(pipe, 64)):
                self._loop.unwatch(pipe)
            for number in numbers or [signal.SIGKILL]:
                self.obey(number)

        self._loop.watch(pipe, read)

    def obey(self, number: int) -> None:
        attempt, suspending = self.attempt, number in (signal.SIGTSTP, signal.SIGCONT)
        if (
            (suspending or number in _FORWARDED)
            and self.party
            and self._context.spec.is_remote_launcher
        ):
            self.party.tell_all("signal", number)
        holder = attempt.crew.debugging.holder if attempt and not attempt.stopping else None
        if suspending:
            self._suspend(number == signal.SIGTSTP)
        elif number in _FORWARDED and "SLURM_STEP_ID" in os.environ:
            self._loop.after(_SAME_SIGNAL, partial(self._forward_once, number))
        elif number in _FORWARDED:
            self._forward(number)
        elif number == signal.SIGINT and holder:
            tree.send([holder.pid], number)  # it only clears the prompt's line
        else:
            self._end(number)

    def stop(self, number: int) -> None:
        self._suspend(False)
        self._orders.kill |= number == signal.SIGKILL
        if self.party:
            self.party.stop(number)
        self._orders.stop = self._orders.stop or number

    def _end(self, number: int) -> None:
        attempt, orders, say = self.attempt, self._orders, self._context.announce
        # Counted here, because spawn()'s caller may pass on the same Ctrl-C that we got.
        self._interrupts += number in _INTERRUPTING
        stopping = attempt and attempt.stopping and (attempt.crew.running or not self.party)
        if number in _INTERRUPTING and (
            self._interrupts > 1 or (stopping and orders.stop != number)
        ):
            orders.kill = True
        elif number == signal.SIGINT and not orders.stop:
            say("interrupted; Ctrl-C again kills the ranks" if attempt else "interrupted")
        elif number not in (signal.SIGPIPE, signal.SIGKILL) and not orders.stop:
            say(f"stopping the job on {signal.Signals(number).name}")
        if number == signal.SIGQUIT and self.party and attempt and not orders.stop:
            attempt.crew.collect_stacks(None, self._quit)  # before other hosts stop their ranks
        else:
            self.stop(number)

    def _quit(self, stacks: str) -> None:
        self._context.console.say(f"stacks at SIGQUIT:\n{stacks}")
        self.stop(signal.SIGQUIT)

    def _on_direct(self, number: int) -> None:
        """Schedulers signal every process. Only asking to end is harmless when it comes twice."""
        self._direct[number] = time.monotonic()
        if number in _ENDING:
            self.obey(number)

    def _forward_once(self, number: int) -> None:
        """If SLURM's signal has reached the agent, it has reached the ranks."""
        if time.monotonic() - self._direct.get(number, 0) > 10 * _SAME_SIGNAL:
            self._forward(number)

    def _forward(self, number: int) -> None:
        if attempt := self.attempt:
            for rank in attempt.crew.running.values():
                if not rank.id.is_server:  # a server would only die of it
                    rank.evidence.forwarded = number
                    attempt.crew.send(rank, number)

    def _suspend(self, suspended: bool) -> None:
        if suspended != self.suspended:
            self.suspended = suspended
            self._loop.clock.set_paused("suspended", suspended)
            self._context.console.freeze(suspended)
            below = [] if self._context.spec.is_remote_launcher else tree.descendants()
            tree.send(below, signal.SIGSTOP if suspended else signal.SIGCONT)
