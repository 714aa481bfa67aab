"""The ranks of one attempt on this host: starts them, signals them, and releases them."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from oarlock import linux
from oarlock.env.plan import OF_A_RANK, RankPlan
from oarlock.env.rank_id import name_ranks
from oarlock.env.spec import STDERR
from oarlock.launcher.base import tree
from oarlock.launcher.events import EventStream, RankExited, RankStarted, RankStateChanged
from oarlock.launcher.failure import causes
from oarlock.launcher.failure.evidence import Evidence
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.failure.stacks import Dumps
from oarlock.launcher.output.lines import Block
from oarlock.launcher.ranks import last_words
from oarlock.launcher.ranks.connections import BOOTSTRAP_VARIABLE, bootstrap_variables
from oarlock.launcher.ranks.monitor import RankMonitor
from oarlock.launcher.ranks.offers import NextAttempt
from oarlock.launcher.ranks.process import Process, ProcessFactory
from oarlock.launcher.ranks.rank import Rank
from oarlock.launcher.ranks.template import Template
from oarlock.launcher.ranks.wrappers import WrapperWatcher
from oarlock.launcher.round import Round
from oarlock.linux import affinity
from oarlock.rendezvous.store.messages import ADDRESS_VARIABLE

_STDERR_LINES = 12  # A report that has no traceback quotes this many.


class LocalRanks:
    """Iterating over it gives the ranks that have been started so far.

    `earlier` are the ranks of the attempt before, of which this one takes over any that are spared.
    """

    def __init__(
        self,
        round: Round,
        processes: ProcessFactory,
        template: Template,
        monitor: RankMonitor,
        events: EventStream,
        store_address: str,
        earlier: "LocalRanks | None" = None,
    ) -> None:
        self.plans = round.plan()  # A remote launcher has none.
        self.monitor = monitor
        self.spared: list[Rank] = []  # These may go on in the next attempt.
        self._earlier = earlier
        self._local_ranks = {plan.rank: index for index, plan in enumerate(self.plans)}
        self._released: set[int] = set()
        self._round = round
        self._spec = round.spec
        self._processes = processes
        self._template = template
        self._events = events
        self._store_address = store_address
        self._running: set[int] = set()
        self._oom_kills_before = linux.oom_kills()
        self._while_running = contextlib.ExitStack()
        if round.number == 0:
            monitor.on_python_started = WrapperWatcher(round.spec, events.say).on_python_started

    def __iter__(self) -> Iterator[Rank]:
        return iter(list(self.monitor.ranks.values()))

    def __getitem__(self, number: int) -> Rank:
        return self.monitor.ranks[number]

    def __contains__(self, number: int) -> bool:
        return number in self.monitor.ranks

    @property
    def any_running(self) -> bool:
        return bool(self._running)

    @property
    def any_alive(self) -> bool:
        """This also counts a script whose wrapper has already gone."""
        return self.any_running or self.monitor.connections.any_open

    def prepare(self) -> None:
        """Open the logs, take over the survivors and ready the template.

        Raises UsageError if the logs cannot be opened, or if the ranks' MPI cannot be served.
        """
        numbers = [plan.rank for plan in self.plans]
        try:
            self._processes.logs.begin(self._spec, numbers, self._round.number)
        finally:
            self._take_over_survivors()
        if self.plans:
            environ = self._environment(self.plans[0])
            self._template.prepare(self._round, numbers[0], environ)
            self.monitor.mpi.prepare(environ)

    def start(self, plan: RankPlan) -> None:
        """Start one rank, unless it is a survivor. Raises OSError if its program cannot be run."""
        if plan.rank not in self:
            self._start_process(plan)
        if plan is self.plans[-1]:
            # Each thread of a rank may connect to us. No rank is left to inherit the higher limit.
            self._while_running.enter_context(linux.all_descriptors())

    def _start_process(self, plan: RankPlan) -> None:
        process = self._processes.new(self._spec, plan.rank, self._local_ranks[plan.rank])
        rank = self._add(plan, process)
        rank.places = [(self._round.number, rank.number)]
        environ = self._environment(plan)
        address = self.monitor.connections.address_for(rank.number, process.stderr.write_end)
        environ |= bootstrap_variables(address, environ)
        changes, pmi = self.monitor.mpi.admit(rank, self._local_ranks[plan.rank], environ)
        environ = {name: value for name, value in (environ | changes).items() if value is not None}
        with pmi or contextlib.nullcontext():
            if pmi:
                pmi.set_inheritable(True)
                environ["PMI_FD"] = str(pmi.fileno())
            cpus = self._spec.cpus_of(self._local_ranks[plan.rank])
            if not self._template.fork(rank, environ, changes, pmi, cpus):
                with affinity.inherited(cpus):
                    process.execute(self._spec.command, environ, rank.has_stdin)
        rank.evidence.process_started(process.pid)
        self._announce(rank, is_kept=False)

    def _take_over_survivors(self) -> None:
        earlier, self._earlier = self._earlier, None
        if earlier is None:
            return
        survivors = []
        for rank in earlier.spared:
            if rank.evidence.is_ready_to_survive:
                survivors.append(rank)
                self._take_over(earlier, rank)
            else:
                name, how = name_ranks([rank.number]), causes.how_it_left(rank.evidence)
                self._events.say(f"{name} {how} between two attempts, so it starts anew too")
        earlier.spared = survivors
        earlier.close()
        earlier.spared = []

    def _take_over(self, earlier: "LocalRanks", survivor: Rank) -> None:
        """A survivor keeps its local rank, and so its device. Its rank changes with the hosts."""
        assert survivor.offer_socket
        local_rank = earlier._local_ranks[survivor.number]
        before, plan = earlier.plans[local_rank].env, self.plans[local_rank]
        if plan.rank != survivor.number:
            self._processes.renumber(survivor.process, self._spec, plan.rank, local_rank)
        rank = self._add(plan, survivor.process)
        rank.evidence.process_survived(survivor.evidence)
        self.monitor.connections.take_over(earlier.monitor.connections, survivor.number, plan.rank)
        self.monitor.follow_offer(rank, survivor.offer_socket)
        self._announce(rank, is_kept=True)

        names = [name for name in {*before, *plan.env} if before.get(name) != plan.env.get(name)]
        changes = {name: plan.env.get(name) for name in names}
        survivor.offer_socket.send(NextAttempt(changes))
        rank.places = [*survivor.places, (self._round.number, rank.number)]
        rank.new_variables = survivor.new_variables | changes
        if rank.evidence.is_wrapped:
            self.monitor.connections.leave_variables(*rank.places[0], rank.new_variables)

    def _add(self, plan: RankPlan, process: Process) -> Rank:
        log = self._processes.logs.path(plan.rank)
        rank = Rank(process, Evidence(plan.rank, self._spec.host.name, log))
        self.monitor.ranks[rank.number] = rank
        process.on_exit(partial(self._on_exit, rank))
        return rank

    def _announce(self, rank: Rank, is_kept: bool) -> None:
        self._running.add(rank.number)
        host, pid = self._spec.host.name, rank.process.pid
        self._events.emit(RankStarted(self._round.number, rank.number, host, pid, is_kept))

    def is_alive(self, rank: Rank) -> bool:
        """Say whether a rank's process still runs, or a script whose wrapper has gone.

        To be exact, this first handles all that the rank's scripts have reported so far.
        """
        return rank.process.running or bool(self.monitor.connections.of(rank.number))

    def notice_exits(self) -> None:
        """Handle the exits that have already happened, without waiting for the loop to."""
        self._processes.children.reap()

    def tell_to_stop(self, rank: Rank, signum: int) -> None:
        """Send a signal that ends the rank. Whatever the rank does from here on is no failure."""
        # Peers may notice a rank's death before we can reap it. We have not stopped such a rank.
        is_dying = rank.process.running and linux.is_exiting(rank.process.pid)
        if not rank.evidence.signalled and not is_dying:
            rank.evidence.was_told_to_stop()
            self._events.emit(RankStateChanged(rank.number, "stopping"))
        self._send(rank, signum)
        if signum != signal.SIGKILL:
            self._send(rank, signal.SIGCONT)  # A stopped process could not act on the signal.

    def kill(self, numbers: Sequence[int], signum: int) -> None:
        """Kill those of these ranks that are on this host. That counts as their failure."""
        for number in numbers:
            if number in self:
                self._send(self[number], signum)

    def decline_offers(self) -> None:
        """Spare no rank. Each that waits for the next attempt raises its error instead."""
        self.spared = []
        for rank in self:
            if rank.offer_socket:
                rank.offer_socket.read()
                rank.offer_socket.close()
            if (
                rank.evidence.offer
                and rank.evidence.offer.state == "inside"
                and self.is_alive(rank)
            ):
                rank.evidence.offer_changed(rank.evidence.offer._replace(state="declined"))

    def forward(self, signum: int) -> None:
        """Pass one of the user's signals on to the trainers. A server would only die of it."""
        for rank in self:
            if rank.process.running and not rank.id.is_server:
                rank.evidence.was_forwarded(signum)
                self._send(rank, signum)

    def signal_every_process(self, signum: int) -> None:
        """Signal the ranks and all that they have started, as Ctrl-Z must."""
        if not self._spec.is_remote_launcher:  # Its children, ssh or srun, must keep running.
            groups = [-rank.process.pid for rank in self if rank.process.running]
            tree.send(tree.descendants() or groups, signum)  # Without /proc, none can be listed.

    def last_output_at(self, numbers: Sequence[int] = ()) -> float:
        """Return when any of these ranks last wrote something; by default, any of all."""
        times = [0.0]
        for rank in [self[number] for number in numbers] or self:
            times += [rank.process.stdout.active_at, rank.process.stderr.active_at]
        return max(times)

    def last_line(self, number: int) -> str:
        process = self[number].process
        latest = max(process.stdout, process.stderr, key=lambda stream: stream.active_at)
        return "".join(latest.recent()[-1:])

    def collect_dumps(self, ranks: Sequence[int] | None, done: Callable[[Dumps], None]) -> None:
        """Ask those of the `ranks` that are on this host for stacks; by default, all that run."""
        chosen = self._running
        if ranks is not None:
            chosen = {number for number in ranks if number in self}
        self.monitor.dumps.collect(sorted(chosen), done)

    @property
    def leftovers_killed(self) -> int:
        return self._processes.children.orphans_killed

    def has_leftovers(self) -> bool:
        """Say whether any process is below the agent that must not outlive the attempt."""
        if not linux.can_list_processes():
            return linux.has_children() and not self.spared
        return bool(tree.descendants(self._is_spared))

    def end_leftovers(self, gone_within: Callable[[float], bool], patience: float) -> list[int]:
        """Return the pids that even SIGKILL did not end."""
        return tree.end(gone_within, patience, self._is_spared)

    def close(self) -> None:
        """Release the pipes and sockets of all but the spared ranks, and complete the evidence."""
        spared = {rank.number for rank in self.spared}
        ranks = [rank for rank in self if rank.number not in spared]
        ranks = [rank for rank in ranks if rank.number not in self._released]
        self._released.update(rank.number for rank in ranks)
        self.monitor.connections.close(spared)
        self.monitor.mpi.close()
        was_cut_short = any(rank.evidence.failed or rank.evidence.signalled for rank in ranks)
        saw_oom_kill = was_cut_short and linux.oom_kills() > self._oom_kills_before
        for rank in ranks:
            if rank.offer_socket:
                rank.offer_socket.close()
            rank.process.close()
            stderr = rank.process.stderr.recent()[-_STDERR_LINES:]
            rank.evidence.attempt_ended(stderr, saw_oom_kill)
        self._while_running.close()
        self._explain_last_words(ranks)
        if saw_oom_kill and not any(causes.was_killed_for_memory(rank.evidence) for rank in self):
            self._events.say(
                f"{causes.OOM_KILL} in this attempt, perhaps of a rank's child or of the launcher"
            )

    def show_other_errors(self, failure: Failure | None) -> None:
        """Print each different traceback of this host once, unless the report will show it."""
        seen = set()
        for number, raised in sorted(self.monitor.unshown.items()):
            # The culprit may be on another host, so its traceback is looked for in the failure.
            is_in_report = failure is not None and raised.traceback.rstrip("\n") in failure.detail
            if raised.traceback not in seen and not is_in_report:
                seen.add(raised.traceback)
                text = raised.traceback.encode()
                # This goes straight to the console, whatever --show-ranks says.
                self._processes.console.outlets[STDERR].write_lines(number, Block(text, text))

    def _explain_last_words(self, ranks: Sequence[Rank]) -> None:
        """Say what each failed rank has run into on this machine, such as one of its limits."""
        ranks_by_cause: dict[str, list[int]] = {}
        for rank in ranks:
            if not rank.evidence.failed:
                continue
            words = rank.process.stderr.recent()[-_STDERR_LINES:]
            if rank.evidence.raised:
                words.append(rank.evidence.raised.traceback)
            if cause := last_words.explain("\n".join(words), self._spec.command):
                ranks_by_cause.setdefault(cause, []).append(rank.number)
        for text, numbers in ranks_by_cause.items():
            self._events.say(f"in {name_ranks(numbers)}, {text}")

    def _environment(self, plan: RankPlan) -> dict[str, str]:
        environ = self._spec.environ
        inherited = {name: environ[name] for name in environ if name not in OF_A_RANK}
        return {**inherited, **plan.env, ADDRESS_VARIABLE: self._store_address}

    def _send(self, rank: Rank, signum: int) -> None:
        rank.send(signum, [each.pid for each in self.monitor.connections.of(rank.number)])

    def _is_spared(self, process: linux.Process) -> bool:
        if process.pid in (self._template.pid, self.monitor.mpi.helper_pid):
            return True
        if any(rank.process.pid in (process.pid, process.group) for rank in self.spared):
            return True
        return self._is_daemon_of_spared(process) or tree.is_shm_manager(process)

    def _is_daemon_of_spared(self, process: linux.Process) -> bool:
        """A daemon has left its rank's group and lost its parent, so only its variables tell."""
        if not self.spared or process.parent != os.getpid():
            return False
        variables = linux.variables_of(process.pid)
        if variables.get(BOOTSTRAP_VARIABLE, "").startswith("template:"):
            return False  # Whatever any rank has only forked still shows the template's variables.
        origin = variables.get("OARLOCK_ATTEMPT"), variables.get("RANK")
        places = [place for rank in self.spared for place in rank.places]
        return any(origin == (str(attempt), str(number)) for attempt, number in places)

    def _on_exit(self, rank: Rank, returncode: int) -> None:
        self._running.discard(rank.number)
        self.monitor.on_exit(rank, returncode)
        self._events.emit(RankExited(self._round.number, rank.number, returncode))
