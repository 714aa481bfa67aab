"""Ends an attempt on this host for all ranks but those that may go on in the next one.

`failure/survival.py` decides for the whole job, once every host has done what is in this file.
"""

import signal

from oarlock.env.rank_id import name_ranks
from oarlock.env.spec import Spec
from oarlock.launcher.agent.shutdown import end_leftovers, time_for_exit_hooks
from oarlock.launcher.base import tree
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.events import EventStream
from oarlock.launcher.failure import survival
from oarlock.launcher.failure.outcome import HANGS
from oarlock.launcher.failure.policy import Decision
from oarlock.launcher.ranks.local import LocalRanks
from oarlock.launcher.ranks.offers import AttemptEnding
from oarlock.launcher.ranks.rank import Rank
from oarlock.launcher.requests import StopRequest
from oarlock.text import duration

_SAY_WHY_AFTER = 2.0


class PartialShutdown:
    """A request to stop the job cuts every wait short, and a whole Shutdown then follows."""

    def __init__(
        self, loop: Loop, events: EventStream, stop: StopRequest, spec: Spec, ranks: LocalRanks
    ) -> None:
        self._loop = loop
        self._events = events
        self._stop = stop
        self._spec = spec
        self._ranks = ranks
        self._began = loop.clock.now()

    def run(self, decision: Decision) -> list[Rank]:
        """Return the ranks that are ready for the next attempt. All others have ended by then.

        If none is returned, the caller must stop the ranks in the usual way.
        """
        candidates = self._find_candidates(decision)
        if not candidates:
            return []
        self._ranks.spared = candidates
        self._ranks.monitor.terminal.cancel()
        reason = decision.regroup
        if decision.failure:
            reason = decision.failure.summary
        for rank in candidates:
            assert rank.offer_socket
            rank.offer_socket.send(AttemptEnding(reason))
        self._end([rank for rank in self._ranks if rank not in candidates])

        is_hang = decision.failure is not None and decision.failure.kind in HANGS
        self._await_ready(candidates, is_hang)
        stuck = [rank for rank in candidates if _is_inside(rank)]
        if self._stop.signal:
            return []
        if stuck and not is_hang:  # After a hang, they are simply the ranks that hang.
            for rank in stuck:
                self._ranks.monitor.on_stuck(rank)
            return []
        ready = [rank for rank in candidates if rank.evidence.is_ready_to_survive]
        if ready:
            self._ranks.spared = ready
            self._end([rank for rank in candidates if rank not in ready])
        if not ready or self._stop.signal:
            return []
        end_leftovers(self._loop, self._events, self._stop, self._ranks, tree.PATIENCE)
        return ready

    def _find_candidates(self, decision: Decision) -> list[Rank]:
        if decision.action == "stop" or self._stop.signal:
            return []
        if any(rank.evidence.mpi for rank in self._ranks):  # Nothing frees a rank from its calls.
            return []
        self._ranks.notice_exits()
        lost = []
        if decision.failure and decision.failure.rank is not None:
            lost.append(decision.failure.rank)
        for rank in self._ranks:
            if rank.offer_socket:
                rank.offer_socket.read()
        candidates = [rank for rank in self._ranks if _is_inside(rank) and rank.number not in lost]
        evidence = [rank.evidence for rank in self._ranks]
        if any(map(_shares_state, candidates)) and survival.find_obstacle(evidence, lost):
            return []
        return candidates

    def _end(self, ranks: list[Rank]) -> None:
        """The survivors are waiting, so these ranks get only the time for their exit hooks."""

        def have_ended() -> bool:
            return bool(self._stop.signal) or not any(map(self._ranks.is_alive, ranks))

        for rank in ranks:
            offer = rank.evidence.offer
            is_leaving = rank.evidence.trouble_at is not None or (offer and offer.state == "raised")
            if _is_inside(rank) or (self._ranks.is_alive(rank) and not is_leaving):
                self._ranks.tell_to_stop(rank, signal.SIGTERM)
        if self._loop.run_until(have_ended, time_for_exit_hooks(self._spec.grace)):
            return
        for rank in filter(self._ranks.is_alive, ranks):
            self._ranks.tell_to_stop(rank, signal.SIGKILL)
        self._loop.run_until(have_ended, self._spec.grace)

    def _await_ready(self, candidates: list[Rank], is_hang: bool) -> None:
        """A rank that is computing notices the loss only at its next collective."""

        def have_answered() -> bool:
            return bool(self._stop.signal) or not any(map(_is_inside, candidates))

        if not any(map(_shares_state, candidates)):
            self._loop.run_until(have_answered)  # A pool's user decides when to give up on a rank.
            return
        # The lost rank counts too, as a new one among the candidates has yet to finish a step.
        offers = [rank.evidence.offer for rank in self._ranks if rank.evidence.offer]
        limit = self._spec.grace + 2 * max(offer.longest_step for offer in offers)
        if is_hang:
            limit = time_for_exit_hooks(self._spec.grace)
        left = limit - self._loop.clock.since(self._began)
        if self._loop.run_until(have_answered, min(left, _SAY_WHY_AFTER)):
            return
        left = limit - self._loop.clock.since(self._began)
        if left > 0:
            busy = name_ranks(rank.number for rank in candidates if _is_inside(rank))
            self._events.say(
                f"recovering; waiting for {busy} to reach a collective or the end of a step, "
                f"for at most {duration(left)} more"
            )
            self._loop.run_until(have_answered, left)


def _is_inside(rank: Rank) -> bool:
    """Say whether a rank's offer stands, and it has yet to say that it is ready."""
    offer = rank.evidence.offer
    if offer is None or rank.offer_socket is None:
        return False
    return offer.state == "inside" and rank.offer_socket.is_open and rank.process.running


def _shares_state(rank: Rank) -> bool:
    return rank.evidence.offer is not None and rank.evidence.offer.shares_state
