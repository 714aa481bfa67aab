"""Runs a job on this host: one attempt after another, until the job has an outcome."""

import contextlib
import os
from collections.abc import Collection, Sequence
from typing import get_args

from oarlock import paths
from oarlock.env.spec import Spec
from oarlock.launcher.agent import shutdown, timeouts
from oarlock.launcher.agent.attempt import Attempt
from oarlock.launcher.agent.channels import follow_requests
from oarlock.launcher.agent.mpi_service import MpiInbox, MpiService
from oarlock.launcher.agent.recording import Recorder
from oarlock.launcher.agent.signals import SignalHandler
from oarlock.launcher.agent.status_service import StatusService
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.cluster.client import ClusterClient
from oarlock.launcher.cluster.peers import Peers
from oarlock.launcher.description import JobDescription
from oarlock.launcher.events import EventStream, JobEnded, JobStarted, Restarting
from oarlock.launcher.failure.outcome import TIMED_OUT, Failure, Outcome, Status, Straggler
from oarlock.launcher.failure.policy import Decision
from oarlock.launcher.failure.report import describe_stragglers
from oarlock.launcher.jobs.control import ControlServer
from oarlock.launcher.output.writer import Writer
from oarlock.launcher.ranks.debugger import TerminalLender
from oarlock.launcher.ranks.local import LocalRanks
from oarlock.launcher.ranks.monitor import RankMonitor
from oarlock.launcher.ranks.process import ProcessFactory
from oarlock.launcher.ranks.template import Template
from oarlock.launcher.requests import RequestRouter, StopRequest
from oarlock.rendezvous.store.server import StoreServer


class Agent:
    """roles.py builds it. All `writers` are flushed before the agent exits."""

    def __init__(
        self,
        job: JobDescription,
        spec: Spec,
        loop: Loop,
        events: EventStream,
        requests: RequestRouter,
        stop: StopRequest,
        processes: ProcessFactory,
        store: StoreServer,
        cluster: ClusterClient,
        writers: Sequence[Writer],
        recorder: Recorder | None,
    ) -> None:
        self._job = job
        self._spec = spec
        self._loop = loop
        self._events = events
        self._requests = requests
        self._stop = stop
        self._processes = processes
        self._store = store
        self._cluster = cluster
        self._writers = writers
        self._recorder = recorder
        self._console = processes.console
        self._template = Template(loop, processes, events, stop, job.caller)
        self._mpi_inbox = MpiInbox(requests)
        self._folder = paths.working_folder()
        self._started_at = loop.clock.now()
        self._stragglers: list[Straggler] = []  # These are of all attempts.
        self._attempt: Attempt | None = None  # This is the latest one.

    def run(self, keeper_pipe: int, relayed: Collection[int]) -> int:
        """Run the job and return its exit code. The keeper passes on the `relayed` signals."""
        self._listen(keeper_pipe, relayed)
        self._announce_start()
        if self._spec.timeout:
            self._console.limit_waiting(self._spec.timeout)
        outcome = self._run_attempts()
        self._events.emit(JobEnded(outcome))
        if self._recorder:
            self._recorder.close()
        shutdown.await_shm_managers(self._loop, self._stop)
        is_flushed = self._console.flush(self._writers, lambda: self._stop.signal)
        if outcome.exit_code:
            return outcome.exit_code
        if self._stop.signal:  # The signal came while the last output was being written.
            return 128 + self._stop.signal
        if not is_flushed:
            return TIMED_OUT
        if self._console.lost_output:
            return os.EX_IOERR
        return 0

    def _listen(self, keeper_pipe: int, relayed: Collection[int]) -> None:
        loop, requests = self._loop, self._requests
        loop.watch(self._store.fileno(), self._store.serve)
        self._store.serve()
        ControlServer(loop, self._job.folder, requests)
        StatusService(loop, self._events, requests, lambda: self._attempt)
        if self._job.caller and self._job.caller.in_notebook:
            from oarlock.launcher.agent.notebook import NotebookService

            NotebookService(
                loop,
                self._job.folder,
                self._events,
                requests,
                self._cluster,
                self._processes,
                lambda: self._attempt,
            )
        if self._job.caller and self._job.caller.is_pool:
            from oarlock.launcher.agent.pool_service import PoolService

            writers = [outlet.writer for outlet in self._console.outlets.values()]
            PoolService(loop, self._events, requests, writers, lambda: self._attempt)
        follow_requests(loop, keeper_pipe, requests)
        signals = SignalHandler(
            loop, self._events, self._stop, self._cluster, self._console, lambda: self._attempt
        )
        signals.listen(requests, relayed)

    def _announce_start(self) -> None:
        spec = self._spec
        command = list(spec.command)
        if self._job.caller:
            command = [self._job.caller.title]
        self._processes.logs.command = command
        instance = self._cluster.instance
        keeper_pid = os.getppid()
        started = JobStarted(spec.job_id, instance, spec.host.name, keeper_pid, command)
        self._events.emit(started)
        for note in spec.notes:
            self._events.say(note)
        if spec.log_dir and "log_dir" not in spec.sources:
            self._events.say(f"writing logs to {spec.log_dir}")

    def _run_attempts(self) -> Outcome:
        restarts_used = 0
        returncodes: list[int | None] = []
        failure = None
        earlier_failures: list[Failure] = []
        decision = None
        while not self._stop.signal:
            peers = self._cluster.next_round(restarts_used)
            if peers is None:
                if not self._stop.signal:
                    failure = self._cluster.failure
                break
            self._follow_working_folder()
            self._attempt = self._new_attempt(peers, decision)
            decision = self._attempt.run()
            restarts_used = decision.restarts_used
            returncodes = decision.returncodes
            self._stragglers += decision.stragglers
            if decision.action == "stop" or self._stop.signal:
                failure = decision.failure
                break
            self._announce_restart(decision, peers)
            if decision.failure:
                earlier_failures.append(decision.failure)
        if self._attempt and decision:
            self._attempt.stop_survivors(decision)
        if failure and failure.kind in get_args(timeouts.Kind):
            self._console.limit_waiting(0)
        self._processes.logs.restore()
        self._template.close()
        self._cluster.close()
        for sentence in describe_stragglers(self._stragglers):
            self._events.announce(sentence)
        return self._outcome(failure, earlier_failures, returncodes)

    def _follow_working_folder(self) -> None:
        """If the working folder has been deleted, move to the one that has taken its place."""
        if self._folder and not paths.working_folder():
            with contextlib.suppress(OSError):
                os.chdir(self._folder)
            if paths.working_folder():
                self._template.discard()  # It would fork the ranks in the old folder.
            else:
                self._events.say(f"warning: the working folder {self._folder} has been deleted")
        self._folder = paths.working_folder() or self._folder

    def _new_attempt(self, peers: Peers, last_decision: Decision | None) -> Attempt:
        earlier_ranks = recovering_since = None
        if self._attempt and last_decision and last_decision.survivors.kept:
            earlier_ranks = self._attempt.ranks
            recovering_since = self._attempt.ending_since
        loop, events, store = self._loop, self._events, self._store
        terminal = TerminalLender(loop, self._console, events)
        linger = shutdown.time_for_exit_hooks(self._spec.grace)
        monitor = RankMonitor(loop, events, store, terminal, self._job.folder, linger, peers.note)
        instance = self._cluster.instance
        monitor.mpi = mpi = MpiService(
            loop, events, self._requests, self._stop, peers, monitor, self._processes, instance
        )
        ranks = LocalRanks(
            peers.round,
            self._processes,
            self._template,
            monitor,
            events,
            store.address,
            earlier_ranks,
        )
        attempt = Attempt(
            loop,
            events,
            self._requests,
            self._stop,
            store,
            self._cluster,
            peers,
            ranks,
            self._started_at,
            recovering_since,
        )
        self._mpi_inbox.begin(mpi)
        return attempt

    def _announce_restart(self, decision: Decision, peers: Peers) -> None:
        restart = None
        if decision.restarts_used > peers.round.restarts_used:
            restart = decision.restarts_used
        most = self._spec.max_restarts
        self._events.emit(
            Restarting(decision.failure, restart, most, decision.regroup, *decision.survivors)
        )

    def _outcome(
        self, failure: Failure | None, earlier: list[Failure], returncodes: list[int | None]
    ) -> Outcome:
        status: Status
        if failure:
            status, exit_code = "failed", failure.exit_code
        elif self._stop.signal:
            status, exit_code = "stopped", 128 + self._stop.signal
        elif self._cluster.exit_code:
            status, exit_code = "failed", self._cluster.exit_code
        else:
            status, exit_code = "succeeded", 0
        job_id = self._spec.job_id
        attempts = 0
        if self._attempt:
            job_id = self._attempt.peers.round.spec.job_id
            attempts = self._attempt.peers.round.number + 1
        stragglers = sorted({straggler.rank for straggler in self._stragglers})
        return Outcome(
            job_id, status, exit_code, attempts, returncodes, failure, earlier, stragglers
        )
