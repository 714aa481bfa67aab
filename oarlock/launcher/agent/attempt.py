"""One attempt from beginning to end: start the ranks, supervise them, decide, and shut down."""

import contextlib
import errno
import os
from collections.abc import Callable
from typing import NamedTuple

from oarlock import limits
from oarlock.errors import UsageError
from oarlock.launcher.agent.idleness import IdleWatch
from oarlock.launcher.agent.long_waits import LongWaits
from oarlock.launcher.agent.shutdown import LONGEST_WAIT, Shutdown
from oarlock.launcher.agent.stack_collector import StackCollector
from oarlock.launcher.agent.survivors import PartialShutdown
from oarlock.launcher.agent.timeouts import Timeouts
from oarlock.launcher.agent.torch_store.service import TorchStoreService
from oarlock.launcher.agent.watch import Watch
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.cluster.client import ClusterClient
from oarlock.launcher.cluster.peers import Peers
from oarlock.launcher.events import AttemptStarted, EventStream, RanksClosed, Recovered
from oarlock.launcher.failure import blame, held_ports, survival
from oarlock.launcher.failure.evidence import Evidence
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.failure.policy import Decision, Situation, decide
from oarlock.launcher.ranks.local import LocalRanks
from oarlock.launcher.requests import (
    GetBusyTime,
    GetDumps,
    GetQuietTime,
    GetStacks,
    KillRanks,
    LongWait,
    RequestRouter,
    Resumed,
    StopRequest,
)
from oarlock.rendezvous.store.messages import WARN_AFTER, Waiting
from oarlock.rendezvous.store.server import StoreServer

# A host that prints a flood over a slow link may answer so many seconds late, and has not stalled.
_SLOWEST_ANSWER = 120.0

_START_HINTS = {
    errno.ENOEXEC: "a script needs a first line such as #!/bin/sh",
    errno.ENOENT: "check its #! line, which must not end in a Windows line break",
    errno.E2BIG: "shorten its arguments or its environment",
}


class _Reason(NamedTuple):
    """The failure, if any, that made the agent stop the ranks.

    It is fixed before the shutdown, because what goes wrong in ranks that are being stopped is not
    why the attempt ended.
    """

    blames_a_rank: bool = False  # Only a leader may, as no other agent sees all the evidence.
    job_failure: Failure | None = None  # No rank is at fault for this, as with a timeout.
    suspects_stacks: str = ""
    cut: Failure | None = None


class Attempt:
    """`recovering_since` is when the attempt before began to end, if ranks have survived it."""

    def __init__(
        self,
        loop: Loop,
        events: EventStream,
        requests: RequestRouter,
        stop: StopRequest,
        store: StoreServer,
        cluster: ClusterClient,
        peers: Peers,
        ranks: LocalRanks,
        job_started_at: float,
        recovering_since: float | None = None,
    ) -> None:
        self.ending_since: float | None = None
        self._recovering_since = recovering_since
        self._has_resumed = False
        self.peers = peers
        self.ranks = ranks
        self.stacks = StackCollector(loop, stop, ranks, peers)
        self._loop = loop
        self._events = events
        self._requests = requests
        self._stop = stop
        self._store = store
        self._cluster = cluster
        self._spec = peers.round.spec
        self._timeouts = Timeouts(
            self._spec, loop.clock, job_started_at, ranks.last_output_at, lambda: peers.first_finish
        )
        limits = self._spec.warn_after, self._spec.collective_timeout
        self._long_waits = LongWaits(
            loop, events, requests, self.stacks.collect, self._evidence, *limits
        )
        self._watch = Watch(loop, events, requests, peers, self._long_waits.note)
        ranks.monitor.on_offers_calls = self._watch.add
        IdleWatch(loop, events, requests, peers, ranks, self.stacks, self._watch.sees_calls)
        self._torch_store = TorchStoreService(loop, peers.round, cluster, events.say)
        ranks.monitor.torch_store = self._torch_store
        ranks.monitor.on_resumed = self._on_resumed

        # These handlers take the place of the last attempt's.
        requests.on_query(GetStacks, lambda _, reply: self.stacks.collect(None, reply))
        requests.on_query(GetDumps, lambda ask, reply: self.ranks.collect_dumps(ask.ranks, reply))
        requests.on_query(GetQuietTime, lambda _, reply: reply(self._timeouts.quiet_for()))
        requests.on_command(LongWait, self._on_long_wait)
        requests.on_command(KillRanks, self._on_kill_ranks)
        requests.on_command(Resumed, self._on_resumed)

    def run(self) -> Decision:
        """Run the attempt, and return the decision that all hosts share."""
        round = self.peers.round
        hosts = [host.name for host in round.hosts if host.size]
        size = sum(host.size for host in round.hosts)
        instance = self._cluster.instance
        self._events.emit(
            AttemptStarted(
                round.number, self._spec.job_id, instance, hosts, size, self.peers.is_leader
            )
        )
        self._cluster.open_store(self._on_waiting)

        # This host's last bytes may still be on their way when its own ranks have ended.
        with self._watching_links():
            return self._run_and_decide()

    def _run_and_decide(self) -> Decision:
        reason = self._run_ranks()
        if self._spec.trace or not self._stop.signal:  # Otherwise Ctrl-C would have to wait.
            self._watch.take_last_look(give_up=lambda: self._stop.kill or bool(self.peers.losses))
        self._watch.close()
        self._stop_ranks(self._first_decision(reason))
        final = self._final_decision(reason)
        if not final.survivors.kept:
            self.stop_survivors(final)
        self._torch_store.close()  # Until now, the ranks of other hosts may have been using it.
        self.ranks.show_other_errors(final.failure)
        return final

    def stop_survivors(self, decision: Decision) -> None:
        """Stop the ranks that were spared for a next attempt, as they will have no part in one."""
        if self.ranks.spared:
            self._shut_down(decision)
            self.ranks.close()

    def _watching_links(self) -> contextlib.AbstractContextManager[object]:
        if not self._cluster.spans_hosts:
            return contextlib.nullcontext()
        from oarlock.launcher.agent.link_watch import LinkWatch

        def has_rank_exited() -> bool:
            return not all(rank.process.running for rank in self.ranks)

        watch = LinkWatch(self._loop, self.peers, self._requests, has_rank_exited, self._events.say)
        return contextlib.closing(watch)

    def _run_ranks(self) -> _Reason:
        """Start the ranks, and let them run until there is a reason to stop them."""
        if failure := self._start_ranks():
            self._cluster.withdraw(failure)
            return _Reason(job_failure=failure)
        failure = self._supervise()
        self.ending_since = self._loop.clock.now()
        cut = self.peers.cut
        if failure:
            return _Reason(job_failure=failure, cut=cut)
        if self.peers.rank_failed and self.peers.is_leader:
            return _Reason(blames_a_rank=True, suspects_stacks=self._await_cause(), cut=cut)
        return _Reason()

    def _first_decision(self, reason: _Reason) -> Decision:
        """Decide, while the ranks still live, whether the attempt has failed and what follows."""
        peers = self.peers
        if peers.leaders_decision:
            return peers.leaders_decision
        if not peers.is_leader:
            # This host must stop before the leader has spoken, as when its ranks have all exited.
            # What it decides from its own evidence is used only to choose how to stop them.
            reason = reason._replace(blames_a_rank=peers.rank_failed)
        return decide(self._situation(reason))

    def _stop_ranks(self, decision: Decision) -> None:
        self.peers.begin_shutdown(decision)
        partial = PartialShutdown(self._loop, self._events, self._stop, self._spec, self.ranks)
        if not partial.run(decision):
            self._shut_down(decision)
        self.ranks.close()
        self._events.emit(RanksClosed())
        self._store.close_state()

    def _shut_down(self, decision: Decision) -> None:
        shutdown = Shutdown(self._loop, self._events, self._stop, self._spec, self.ranks)
        shutdown.run(decision, self._store.has_joined)

    def _final_decision(self, reason: _Reason) -> Decision:
        """Decide once more when all hosts' ranks are gone, and the evidence is complete."""
        peers = self.peers
        peers.send_results([rank.evidence for rank in self.ranks], reason.job_failure)
        self._loop.run_until(self._can_conclude)
        if peers.final_decision:  # It has come from the leader.
            return peers.final_decision
        # This agent is the leader by now, or is being killed and cannot wait for the leader.
        decision = decide(self._situation(reason))
        if decision.failure:
            held_ports.explain(decision.failure, peers.round.ports.master, self._cluster.hub_port)
        peers.end_attempt(decision)
        return decision

    def _start_ranks(self) -> Failure | None:
        spec, peers = self._spec, self.peers
        try:
            self.ranks.prepare()
        except UsageError as error:
            return Failure("start", f"{spec.host.name} {error}", 2)
        self._timeouts.note_activity(self._loop.clock.now())  # Preloading is no stall.
        for count, plan in enumerate(self.ranks.plans, 1):
            if self._stop.signal or peers.rank_failed or peers.leaders_decision or peers.losses:
                break
            try:
                self.ranks.start(plan)
            except OSError as error:
                return self._describe_start_error(error)
            if count % 8 == 0:  # Starting hundreds of ranks takes long enough to matter for Ctrl-C.
                self._loop.turn(0)
        return None

    def _describe_start_error(self, error: OSError) -> Failure:
        what = self._spec.command[0]
        if self._cluster.spans_hosts:
            what += f" on {self._spec.host.name}"
        hint = _START_HINTS.get(error.errno or 0) or limits.explain(error)
        if error.errno == errno.ENOENT and not os.path.exists(error.filename):
            hint = "it has been deleted or moved since the job began"
        hint = hint or "check that it runs on its own"
        return Failure("start", f"cannot run {what} ({error.strerror}); {hint}", 126)

    def _supervise(self) -> Failure | None:
        """Return when there is a reason to stop; with the failure, if no rank is at fault."""
        peers = self.peers

        def should_stop() -> bool:
            # Only the leader acts on a failure. It then tells the others to halt.
            has_failure = bool(peers.rank_failed or peers.job_failure or self._long_waits.failure)
            return self._is_over() or (peers.is_leader and has_failure)

        # The first rank to finish brings a new deadline, so the wait is made in two parts.
        timeout = self._wait(lambda: should_stop() or peers.first_finish is not None)
        return timeout or self._wait(should_stop) or peers.job_failure or self._long_waits.failure

    def _is_over(self) -> bool:
        """Say whether the attempt is ending for any other reason than a rank's failure."""
        peers = self.peers
        if self._stop.signal or peers.leaders_decision or peers.regroup or peers.losses:
            return True
        # The leader stays until the other hosts' ranks have ended too.
        return not self.ranks.any_running and (peers.others_have_ended or not peers.is_leader)

    def _wait(self, done: Callable[[], bool]) -> Failure | None:
        """Wait for `done`. The leader returns a failure if one of the timeouts passes first."""
        if not self.peers.is_leader:
            self._loop.run_until(done)
            return None
        while not self._loop.run_until(done, self._timeouts.time_left()):
            if self._timeouts.expired() == "stall":
                self._ask_others_about_output()
            if kind := self._timeouts.expired():
                stuck = [rank.rank for rank in self._evidence() if rank.returncode is None]
                return self._timeouts.describe(kind, stuck, self.stacks.wait_for(stuck))
        return None

    def _ask_others_about_output(self) -> None:
        """This host has been quiet for too long, but a stall is a matter for the whole job."""
        self._requests.submit(GetBusyTime(), self._excuse_rest)
        replies: list[list[float]] = []
        self.peers.gather(GetQuietTime(), float, replies.append, within=_SLOWEST_ANSWER)
        self._loop.run_until(lambda: replies or self._is_over())
        if not replies:  # The attempt is ending for another reason.
            replies.append([0.0])
        for quiet_for in replies[0]:
            self._timeouts.note_activity(self._loop.clock.now() - quiet_for)

    def _excuse_rest(self, busy_for: float | None) -> None:
        """A pool that waits for its next call has not stalled."""
        if busy_for is not None:
            self._timeouts.note_activity(self._loop.clock.now() - busy_for)

    def _await_cause(self) -> str:
        """If only victims have failed so far, give the culprit a few seconds to show itself.

        Return the stacks of the suspects that still run without any sign of trouble.
        """
        self.ranks.monitor.terminal.cancel()
        self._loop.run_until(
            lambda: self._is_over() or blame.find_culprit(self._evidence()).certain,
            min(self._spec.grace / 2, LONGEST_WAIT),
        )
        if self.peers.losses:  # A lost host explains enough.
            return ""
        culprit, error, certain = blame.find_culprit(self._evidence())
        was_named = error is not None and error.call != ""
        suspects = self._evidence()
        if certain or was_named:
            suspects = [culprit]
        return self.stacks.wait_for([rank.rank for rank in suspects if rank.is_silent])

    def _can_conclude(self) -> bool:
        peers = self.peers
        has_all_results = peers.is_leader and peers.others_have_ended
        return has_all_results or peers.final_decision is not None or self._stop.kill

    def _evidence(self) -> list[Evidence]:
        return self.peers.evidence(rank.evidence for rank in self.ranks)

    def _situation(self, reason: _Reason) -> Situation:
        """Put the reason for which the attempt ends together with all that is known by now."""
        spec, peers = self._spec, self.peers
        return Situation(
            ranks=self._evidence(),
            attempt=peers.round.number,
            restarts_used=peers.round.restarts_used,
            max_restarts=spec.max_restarts,
            is_elastic=spec.cluster is not None and spec.cluster.is_elastic,
            rank_failed=reason.blames_a_rank,
            job_failure=reason.job_failure,
            losses=peers.losses,
            stop_signal=self._stop.signal,
            regroup=peers.regroup,
            leaving_signal=peers.leaving_signal,
            cut_off=peers.cut_off,
            cut=reason.cut,
            suspects_stacks=reason.suspects_stacks,
            mismatch=self._watch.mismatch(),
            stragglers=self._watch.stragglers(),
        )

    def _on_waiting(self, number: int, waiting: Waiting) -> float:
        """Take what a rank says of its wait, and return how long that wait has lasted."""
        waited = self._loop.clock.since(waiting.since)
        if number not in self.ranks:  # A process has joined under a rank that is not this host's.
            return waited
        self.ranks.monitor.on_waiting(self.ranks[number], waiting)
        is_long = waited >= min(waiting.warn_after, self._spec.first_long_wait)
        if waiting.state == "slow" and waiting.ranks and is_long and not self._is_failing:
            # A call's own timeout may bring its warning forward. Without one, the option decides.
            own_limit = None
            if waiting.warn_after < WARN_AFTER:
                own_limit = waiting.warn_after
            is_for_new_ranks = self._awaits_new_ranks(number)
            wait = LongWait(
                [number], waiting.call, waiting.ranks, waited, own_limit, is_for_new_ranks
            )
            self.peers.tell_leader(wait)
        return waited

    def _awaits_new_ranks(self, number: int) -> bool:
        """Say whether ranks have survived in `recover`, and this one has yet to meet all others."""
        if self._recovering_since is None or self._has_resumed:
            return False
        offer = self.ranks[number].evidence.offer
        if offer and offer.has_met:
            return False
        return survival.is_in_recover([rank.evidence for rank in self.ranks])

    def _on_kill_ranks(self, request: KillRanks) -> None:
        self.ranks.kill(request.ranks, request.signal)
        if self.peers.is_leader:
            self.peers.gather(request, None, lambda replies: None)

    def _on_resumed(self, resumed: Resumed) -> None:
        """Every rank says this. The first to do so speaks for all."""
        if self._has_resumed:
            return
        self._has_resumed = True
        if not self.peers.is_leader:
            self.peers.tell_leader(resumed)
        if self._recovering_since is not None:
            seconds = self._loop.clock.since(self._recovering_since)
            self._events.emit(Recovered(self.peers.round.number, resumed.step, seconds))

    def _on_long_wait(self, wait: LongWait) -> None:
        if not self._is_failing:
            self._long_waits.note(wait)

    @property
    def _is_failing(self) -> bool:
        """A wait is no news once a rank has failed, or the ranks are being stopped."""
        return self.peers.rank_failed or self.peers.is_shutting_down
