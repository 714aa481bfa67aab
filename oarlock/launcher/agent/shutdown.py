"""Ends an attempt's ranks on this host, and then whatever they have left behind."""

import signal
from collections.abc import Callable

from oarlock.env.rank_id import name_ranks
from oarlock.env.spec import Spec
from oarlock.launcher.base import tree
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.events import EventStream
from oarlock.launcher.failure import cuts
from oarlock.launcher.failure.policy import Decision
from oarlock.launcher.ranks.local import LocalRanks
from oarlock.launcher.ranks.rank import Rank
from oarlock.launcher.requests import StopRequest
from oarlock.text import counted

# However long --grace is, a rank that may be about to exit by itself gets only these many seconds.
LONGEST_WAIT = 5.0
_TIME_TO_NOTICE = 0.25  # A process gets this long to notice by itself that another has gone.
_SAY_WHY_AFTER = 1.0  # If a shutdown takes longer than this, the user is told what is going on.


def time_for_exit_hooks(grace: float) -> float:
    """Return how long a rank that is already failing may spend in its handlers and exit hooks."""
    return min(grace / 4, LONGEST_WAIT)


class Shutdown:
    """All of its deadlines count from when it is made. A request to kill cuts every wait short."""

    def __init__(
        self, loop: Loop, events: EventStream, stop: StopRequest, spec: Spec, ranks: LocalRanks
    ) -> None:
        self._loop = loop
        self._events = events
        self._stop = stop
        self._spec = spec
        self._ranks = ranks
        self._began = loop.clock.now()

    def run(self, decision: Decision, has_joined_store: Callable[[int], bool]) -> None:
        """Stop the ranks in the way that fits a failure, a request to stop, or success."""
        self._ranks.monitor.terminal.cancel()
        if self._spec.is_remote_launcher:  # It has no ranks, and its starters must stay.
            return
        stop_signal = self._stop.signal
        # Survivors hold the latest state, so they get the signal and their time to save. It must
        # come first, as a rank whose offer is declined goes on to raise its collective's error.
        interrupts_recovery = bool(stop_signal and self._ranks.spared)
        if interrupts_recovery and not self._stop.kill:
            self._signal(_as_ranks_get(stop_signal), spare=lambda rank: rank.id.is_server)
        self._ranks.decline_offers()
        if decision.regroup and not stop_signal:
            stop_signal = signal.SIGTERM
        if decision.failure and not interrupts_recovery:
            self._stop_after_failure(decision, has_joined_store)
        elif stop_signal:
            self._stop_on_request(stop_signal)
        else:
            self._clear_up_after_success()
            return
        self._kill_after_grace()
        # A wrapper may die of SIGTERM at once, while the program behind it is still saving.
        patience = 0.0
        if stop_signal == signal.SIGTERM and not self._stop.kill:
            patience = self._left_of(self._spec.grace)
        self._end_leftovers(patience)

    def _stop_after_failure(
        self, decision: Decision, has_joined_store: Callable[[int], bool]
    ) -> None:
        """Signal the ranks in three waves, so that those that are failing can finish doing so."""
        hooks_time = time_for_exit_hooks(self._spec.grace)
        if decision.failure and decision.failure.kind == cuts.KIND:
            # No rank has gone, so nothing would wake the ranks that wait.
            self._signal(signal.SIGTERM, spare=lambda rank: rank.evidence.trouble_at is not None)
        # A rank that uses oarlock's collectives is about to get PeerLost, which it may handle.
        self._signal(
            signal.SIGTERM, spare=lambda rank: _is_leaving(rank) or has_joined_store(rank.number)
        )
        self._ranks_end_by(min(_TIME_TO_NOTICE, hooks_time))
        self._signal(signal.SIGTERM, spare=_is_leaving)
        if not self._ranks_end_by(min(_SAY_WHY_AFTER, hooks_time)):
            if decision.action == "restart":
                self._events.say("the attempt has failed; stopping the ranks to restart them")
            else:
                self._events.say("the job has failed; stopping it (Ctrl-C kills it at once)")
        self._ranks_end_by(hooks_time)
        self._signal(signal.SIGTERM)

    def _stop_on_request(self, signum: int) -> None:
        if self._stop.kill:
            return
        # Trainers may need the parameter servers for a last save. Those then end by themselves.
        self._signal(_as_ranks_get(signum), spare=lambda rank: rank.id.is_server)
        trainers = [rank for rank in self._ranks if not rank.id.is_server]
        has_servers = any(rank.id.is_server for rank in self._ranks)
        # On several hosts, some trainers are elsewhere, so servers get the whole grace period.
        if has_servers and not self._spec.cluster:
            self._loop.run_until(
                lambda: self._stop.kill or not any(map(self._ranks.is_alive, trainers)),
                self._left_of(self._spec.grace),
            )
            self._loop.run_until(lambda: not self._ranks.any_running, _TIME_TO_NOTICE)
            self._signal(signal.SIGTERM)

    def _kill_after_grace(self) -> None:
        in_time = self._ranks_end_by(self._spec.grace)
        alive = [rank for rank in self._ranks if self._ranks.is_alive(rank)]
        if not in_time:
            late = name_ranks(rank.number for rank in alive)
            self._events.say(f"killing {late}, still running after --grace {self._spec.grace:g}")
        for rank in alive:
            self._ranks.tell_to_stop(rank, signal.SIGKILL)

    def _clear_up_after_success(self) -> None:
        killed_before = self._ranks.leftovers_killed
        # Helpers, such as multiprocessing's resource tracker, follow their ranks out.
        self._loop.run_until(lambda: not self._ranks.has_leftovers(), tree.PATIENCE)
        self._end_leftovers(0)
        if killed := self._ranks.leftovers_killed - killed_before:
            self._events.say(
                f"ended {counted(killed, 'background task')} that the ranks left running"
            )

    def _signal(self, signum: int, *, spare: Callable[[Rank], bool] = lambda rank: False) -> None:
        """Tell each rank to stop that has not been told yet, except those to `spare`."""
        self._ranks.notice_exits()  # A rank that has just died must not count as stopped by us.
        for rank in self._ranks:
            if not rank.evidence.signalled and self._ranks.is_alive(rank) and not spare(rank):
                self._ranks.tell_to_stop(rank, signum)

    def _left_of(self, seconds: float) -> float:
        return seconds - self._loop.clock.since(self._began)

    def _ranks_end_by(self, seconds: float) -> bool:
        """Wait until so many seconds into the shutdown. Return False if that time ran out."""
        return self._loop.run_until(
            lambda: self._stop.kill or not self._ranks.any_alive, self._left_of(seconds)
        )

    def _end_leftovers(self, patience: float) -> None:
        end_leftovers(self._loop, self._events, self._stop, self._ranks, patience)


def end_leftovers(
    loop: Loop, events: EventStream, stop: StopRequest, ranks: LocalRanks, patience: float
) -> None:
    """Send SIGTERM to every process that is left, and SIGKILL after `patience`."""
    was_killing = stop.kill

    def gone_within(seconds: float) -> bool:
        can_be_hurried = seconds > tree.PATIENCE and not was_killing
        loop.run_until(lambda: not ranks.has_leftovers() or (can_be_hurried and stop.kill), seconds)
        return not ranks.has_leftovers()

    if remaining := ranks.end_leftovers(gone_within, max(patience, tree.PATIENCE)):
        pids = ", ".join(map(str, remaining))
        events.say(f"even SIGKILL did not end pid {pids}; is a disk or a device stuck?")


def await_shm_managers(loop: Loop, stop: StopRequest) -> None:
    """Wait for PyTorch's `torch_shm_manager` processes, which each attempt's clean-up spares."""

    def have_gone() -> bool:
        return stop.kill or not tree.descendants(lambda process: not tree.is_shm_manager(process))

    loop.run_until(have_gone, LONGEST_WAIT)


def _as_ranks_get(stop_signal: int) -> int:
    if stop_signal == signal.SIGINT:
        return signal.SIGINT
    return signal.SIGTERM


def _is_leaving(rank: Rank) -> bool:
    """Say whether a rank is on its way out: it is failing, or waits for a rank that is gone."""
    evidence = rank.evidence
    return evidence.trouble_at is not None or bool(evidence.collective_error or rank.waiting_for)
