"""What each signal to the launcher does to its job. docs/failures.md has the user's view."""

import os
import signal
from collections.abc import Callable, Collection
from functools import partial

from oarlock.launcher.agent.attempt import Attempt
from oarlock.launcher.base import tree
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.cluster.client import ClusterClient
from oarlock.launcher.events import EventStream, Suspended
from oarlock.launcher.output.console import Console
from oarlock.launcher.requests import EndJob, Hurry, RequestRouter, Signal, Stop, StopRequest

_USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_INTERRUPTS = (signal.SIGINT, signal.SIGQUIT)
_SLURM_SPREAD = 0.1  # SLURM signals all processes of a step within this many seconds.


class SignalHandler:
    def __init__(
        self,
        loop: Loop,
        events: EventStream,
        stop: StopRequest,
        cluster: ClusterClient,
        console: Console,
        latest_attempt: Callable[[], Attempt | None],
    ) -> None:
        self._loop = loop
        self._events = events
        self._stop = stop
        self._cluster = cluster
        self._console = console
        self._latest_attempt = latest_attempt
        self._is_suspended = False
        self._interrupts = 0
        self._received_directly_at: dict[int, float] = {}

    def listen(self, requests: RequestRouter, relayed: Collection[int]) -> None:
        """Begin to handle signals. The keeper has blocked the `relayed` ones for us until now."""
        requests.on_command(Signal, lambda request: self._on_signal(request.number))
        requests.on_command(Stop, lambda request: self._stop_job(request.signal))
        requests.on_command(EndJob, lambda request: self._end_job())
        requests.on_command(Hurry, lambda request: self._hurry())
        for signum in relayed:
            self._loop.on_signal(signum, partial(self._on_direct_signal, signum))
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def _on_direct_signal(self, signum: int) -> None:
        """Handle a signal that came to the agent itself, as when a scheduler signals every process.

        The keeper passes the same signal on too. Only a request to end is harmless when it comes
        twice, so any other is just noted.
        """
        self._received_directly_at[signum] = self._loop.clock.now()
        if signum in (signal.SIGTERM, signal.SIGHUP):
            self._on_signal(signum)

    def _on_signal(self, signum: int) -> None:
        attempt = self._latest_attempt()
        debugger_pid = None
        if attempt and not attempt.peers.is_shutting_down:
            debugger_pid = attempt.ranks.monitor.terminal.holder_pid
        if signum == signal.SIGWINCH:
            # The ranks are not sent it, because it makes their bootstrap take stacks.
            self._console.follow_resize()
        elif signum in (signal.SIGTSTP, signal.SIGCONT):
            self._cluster.pass_to_started_agents(Signal(signum))
            self._set_suspended(signum == signal.SIGTSTP)
        elif signum in _USER_SIGNALS:
            self._cluster.pass_to_started_agents(Signal(signum))
            if "SLURM_STEP_ID" in os.environ:
                self._loop.after(_SLURM_SPREAD, partial(self._forward_unless_slurm_has, signum))
            else:
                self._forward(signum)
        elif signum == signal.SIGINT and debugger_pid:
            tree.send([debugger_pid], signum)  # At a prompt, Ctrl-C only clears the line.
        else:
            self._on_ending_signal(signum, attempt)

    def _on_ending_signal(self, signum: int, attempt: Attempt | None) -> None:
        if signum in _INTERRUPTS and self._interrupt_kills(signum, attempt):
            self._stop.kill = True
        elif not self._stop.signal:
            self._announce(signum, attempt)
        if signum == signal.SIGQUIT and attempt and not self._stop.signal and not self._stop.kill:
            # The stacks come first, before any host stops its ranks.
            attempt.stacks.collect(None, self._show_stacks_and_stop)
        else:
            self._stop_job(signum)

    def _interrupt_kills(self, signum: int, attempt: Attempt | None) -> bool:
        """Count an interrupt. The second kills, and so does one during a shutdown."""
        self._interrupts += 1
        if self._interrupts > 1:
            return True
        # The caller of spawn() gets the same Ctrl-C as the keeper, and may have passed it on first.
        if attempt is None or not attempt.peers.is_shutting_down or self._stop.signal == signum:
            return False
        if attempt.ranks.spared:  # The job is recovering, and these ranks may want to save it.
            return False
        # A host whose own ranks have ended is only waiting for the others, which must be told.
        return attempt.ranks.any_running or not self._cluster.spans_hosts

    def _announce(self, signum: int, attempt: Attempt | None) -> None:
        if signum == signal.SIGINT and attempt:
            self._events.announce("interrupted; Ctrl-C again kills the ranks")
        elif signum == signal.SIGINT:
            self._events.announce("interrupted")
        elif signum != signal.SIGPIPE:  # After that one, nobody is reading.
            self._events.announce(f"stopping the job on {signal.Signals(signum).name}")

    def _show_stacks_and_stop(self, stacks: str) -> None:
        self._events.say(f"stacks at SIGQUIT:\n{stacks}")
        self._stop_job(signal.SIGQUIT)

    def _stop_job(self, signum: int) -> None:
        self._set_suspended(False)
        if signum == signal.SIGKILL:
            self._stop.kill = True
        if self._stop.kill:
            self._cluster.pass_to_started_agents(Hurry())
        self._cluster.announce_stop(signum)
        self._stop.signal = self._stop.signal or signum

    def _end_job(self) -> None:
        self._stop.is_for_job = True
        self._on_signal(signal.SIGTERM)

    def _hurry(self) -> None:
        self._stop.kill = True

    def _forward(self, signum: int) -> None:
        if attempt := self._latest_attempt():
            attempt.ranks.forward(signum)

    def _forward_unless_slurm_has(self, signum: int) -> None:
        """If the signal has also come to the agent itself, then SLURM sent it to the ranks too."""
        received_at = self._received_directly_at.get(signum)
        if received_at is None or self._loop.clock.now() - received_at > 10 * _SLURM_SPREAD:
            self._forward(signum)

    def _set_suspended(self, suspended: bool) -> None:
        if suspended == self._is_suspended:
            return
        self._is_suspended = suspended
        self._loop.clock.set_paused("suspended", suspended)
        self._console.freeze(suspended, erase=False)
        self._events.emit(Suspended(suspended))
        attempt = self._latest_attempt()
        if attempt and suspended:
            attempt.ranks.signal_every_process(signal.SIGSTOP)
        elif attempt:
            attempt.ranks.signal_every_process(signal.SIGCONT)
