"""Turns what the ranks report, and their exits, into evidence and events."""

import contextlib
import os
import signal
import socket
from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

from oarlock.env.command import python_advice
from oarlock.env.rank_id import name_rank
from oarlock.launcher.base import tree
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.events import EventStream, RankStateChanged, RankWaiting
from oarlock.launcher.failure import causes
from oarlock.launcher.failure.evidence import Evidence, MpiState, Offer
from oarlock.launcher.failure.raised import Raised
from oarlock.launcher.ranks import offers
from oarlock.launcher.ranks.connections import RankConnection, RankConnections
from oarlock.launcher.ranks.debugger import TerminalLender
from oarlock.launcher.ranks.dumps import DumpCollector
from oarlock.launcher.ranks.rank import Rank
from oarlock.launcher.ranks.reports import (
    BindsPort,
    Hello,
    LoadsMpi,
    MakesStore,
    Note,
    OffersCalls,
    OffersToSurvive,
    Question,
    Report,
    ScriptFailed,
)
from oarlock.launcher.requests import Resumed
from oarlock.rendezvous.store.messages import RankExit, Waiting
from oarlock.rendezvous.store.server import StoreServer


class TorchStore(Protocol):
    """Whoever serves PyTorch's store is told this about the ranks."""

    def on_question(self, connection: RankConnection, question: Question) -> None: ...

    def on_exit(self, rank: int) -> None: ...


class Mpi(Protocol):
    """Whoever serves the ranks' MPI library is asked this."""

    @property
    def helper_pid(self) -> int | None: ...

    def prepare(self, environ: Mapping[str, str]) -> None: ...

    def admit(
        self, rank: Rank, local_rank: int, environ: Mapping[str, str]
    ) -> tuple[dict[str, str | None], socket.socket | None]:
        """Return the changes to a new rank's variables, and any socket that is to be its PMI_FD."""

    def on_loads_mpi(self, rank: Rank, line: socket.socket, report: LoadsMpi) -> None: ...

    def catch_up(self, rank: int) -> None:
        """Handle all that a rank's library has said so far."""

    def close(self) -> None: ...


class RankMonitor:
    """Watches one attempt's ranks on this host.

    Whenever a rank's evidence changes, `on_evidence` is called with it. Whenever a rank or its
    script has gone, the store is told, so that no other rank goes on waiting for it. A wrapped
    script that has failed is killed if it has not exited after `linger` seconds.
    """

    mpi: Mpi  # The agent sets this.

    def __init__(
        self,
        loop: Loop,
        events: EventStream,
        store: StoreServer,
        terminal: TerminalLender,
        folder: str,
        linger: float,
        on_evidence: Callable[[Evidence], None],
    ) -> None:
        self.ranks: dict[int, Rank] = {}
        self.connections = RankConnections(loop, os.path.join(folder, "bootstrap"), self._on_report)
        self.dumps = DumpCollector(loop, self.connections)
        self.terminal = terminal
        # This is called with a rank and a pid, whenever a Python starts as part of that rank.
        self.on_python_started: Callable[[Rank, int], None] = lambda rank, pid: None
        # This takes over the socket on which a rank tells of its framework's calls.
        self.on_offers_calls: Callable[[int, socket.socket, bytes], None] = lambda *_: None
        self.on_resumed: Callable[[Resumed], None] = lambda resumed: None
        self.linger = linger
        # The console has not shown these exceptions yet, as the report may show them.
        self.unshown: dict[int, Raised] = {}
        self.torch_store: TorchStore | None = None  # The attempt sets this.
        self._loop = loop
        self._events = events
        self._store = store
        self._on_evidence = on_evidence
        self._failed: set[int] = set()

    def on_exit(self, rank: Rank, returncode: int) -> None:
        self.connections.of(rank.number)  # This reads the script's last reports first.
        self.mpi.catch_up(rank.number)
        if rank.offer_socket:
            rank.offer_socket.read()
        rank.process.drain()
        rank.waiting_for = ()
        evidence = rank.evidence
        stderr = rank.process.stderr
        wrapper_wrote_more = stderr.active_at > rank.script_failed_at
        evidence.process_exited(
            returncode, self._loop.clock.now(), stderr.recent(), wrapper_wrote_more
        )
        was_forgiven = not evidence.failed and not evidence.signalled
        if evidence.raised and was_forgiven and not evidence.raised.printed:
            self._events.say(
                f"warning: {name_rank(rank.number)} raised {evidence.raised.headline}, "
                "but the wrapper around it exited with code 0"
            )
        # The leader must hear of this rank before it hears from the victims that the store wakes.
        self._evidence_changed(rank)
        self._tell_store_rank_is_gone(rank)
        if self.torch_store:
            self.torch_store.on_exit(rank.number)

    def on_waiting(self, rank: Rank, waiting: Waiting) -> None:
        """Take what a rank says about its wait in one of oarlock's own collectives."""
        if waiting.state == "slow":
            rank.waiting_for = waiting.ranks
            self._events.emit(RankWaiting(rank.number, waiting.call, waiting.ranks))
            return
        rank.waiting_for = ()
        self._events.emit(RankWaiting(rank.number, None, []))
        if waiting.state == "recovered":
            rank.evidence.collectives_recovered()
            self._evidence_changed(rank)
        elif waiting.state != "done":
            rank.evidence.collective_failed(waiting)
            self._evidence_changed(rank)

    def on_mpi_state(self, rank: Rank, state: MpiState) -> None:
        rank.evidence.mpi_changed(state)
        self._on_evidence(rank.evidence)

    def on_mpi_aborted(self, rank: Rank, code: int, must_kill: bool, lost_a_peer: bool) -> None:
        scripts = self.connections.of(rank.number)  # One may have reported the real cause before.
        rank.process.drain()
        now, stderr = self._loop.clock.now(), rank.process.stderr.recent()
        # A wrapper should get its failed script's exit code, and that script will exit by itself.
        is_exiting = rank.evidence.is_wrapped and rank.evidence.trouble_at is not None
        rank.evidence.mpi_aborted(code, now, stderr, lost_a_peer)
        self._evidence_changed(rank)
        if must_kill and not is_exiting:
            rank.process.code_if_killed = code % 256
            rank.send(signal.SIGKILL, [each.pid for each in scripts])

    def follow_offer(self, rank: Rank, offer_socket: offers.OfferSocket) -> None:
        """Listen to a rank that offers to survive, or that has survived the attempt before."""
        if rank.offer_socket:  # This is of an earlier call of `recover`.
            rank.offer_socket.read()
            rank.offer_socket.close()
        rank.offer_socket = offer_socket
        offer_socket.on_message = partial(self._on_offer_message, rank)
        self._on_evidence(rank.evidence)

    def on_stuck(self, rank: Rank) -> None:
        """Note that a rank could not be freed for the next attempt."""
        assert rank.evidence.offer
        rank.evidence.offer_changed(rank.evidence.offer._replace(state="stuck"))
        self._evidence_changed(rank)

    def _on_offer_message(self, rank: Rank, message: offers.FromRank) -> None:
        evidence = rank.evidence
        offer = evidence.offer
        match message:
            case offers.Offers(shares_state):
                evidence.offer_changed(Offer(shares_state))
            case offers.LongStep(seconds) if offer:
                evidence.offer_changed(offer._replace(longest_step=seconds))
            case offers.Interrupted(raised):
                evidence.was_interrupted(raised, self._loop.clock.now())
            case offers.Ready(step, refusal) if offer and offer.state == "inside":
                evidence.offer_changed(offer._replace(state="ready", step=step, refusal=refusal))
                if evidence.is_ready_to_survive:
                    self._events.emit(RankStateChanged(rank.number, "waiting"))
            case offers.Met() if offer:
                evidence.offer_changed(offer._replace(has_met=True))
            case offers.Leaves(by_error=True) if offer and offer.state != "stuck":
                evidence.offer_changed(offer._replace(state="raised"))
            case offers.Leaves() if offer and offer.state != "stuck":
                evidence.offer_changed(offer._replace(state="left"))
            case Resumed():
                self.on_resumed(message)
        self._evidence_changed(rank)

    def _on_report(self, number: int, connection: RankConnection, report: Report) -> None:
        rank = self.ranks.get(number)
        if rank is None:  # A survivor's child may still go by the number of an earlier attempt.
            with contextlib.suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)
            return
        match report:
            case Hello():
                self._on_hello(rank, connection, report)
            case ScriptFailed():
                self._on_script_failed(rank, connection, report)
            case MakesStore() | BindsPort() if self.torch_store:
                self.torch_store.on_question(connection, report)
            case OffersCalls():
                self.on_offers_calls(number, *self.connections.hand_over(connection))
            case LoadsMpi():
                self.mpi.on_loads_mpi(rank, self.connections.hand_over(connection)[0], report)
            case OffersToSurvive():
                connection.answer()
                unix_socket, _ = self.connections.hand_over(connection)
                self.follow_offer(rank, offers.OfferSocket(self._loop, unix_socket))
            case Note.SCRIPT_FINISHED:
                rank.evidence.script_finished(connection.pid)
            case Note.FINALIZED_MPI if rank.evidence.mpi == "active":
                self.on_mpi_state(rank, "finalized")
            case Note.WANTS_TERMINAL if not rank.evidence.signalled:
                rank.process.drain()
                self.terminal.ask(number, connection)
            case Note.RETURNS_TERMINAL:
                self.terminal.give_back(number, connection)
            case Note.QUIT_DEBUGGER:
                now = self._loop.clock.now()
                rank.evidence.user_quit_debugger(now, rank.process.stderr.recent())
                self._evidence_changed(rank)
                connection.answer()
            case Note.CLOSED:
                self._on_closed(rank, connection)

    def _on_hello(self, rank: Rank, connection: RankConnection, hello: Hello) -> None:
        advice = ""
        if connection.pid == rank.process.pid:  # Otherwise a wrapper has chosen the Python.
            advice = python_advice(hello.python, os.environ)
        # Once any rank has failed, all evidence is kept as it is for the report.
        if not self._failed:
            rank.evidence.script_started(connection.pid, hello.python, advice)
        self.on_python_started(rank, connection.pid)

    def _on_script_failed(
        self, rank: Rank, connection: RankConnection, report: ScriptFailed
    ) -> None:
        # A wrapper may run several scripts at once, so this is asked of the connection.
        is_wrapped = connection.pid != rank.process.pid
        rank.process.drain()
        if report.raised and not report.raised.printed:
            self._route_traceback(rank, report.raised, is_wrapped)
        rank.script_failed_at = self._loop.clock.now()
        stderr = rank.process.stderr.recent()
        rank.evidence.script_failed(
            connection.pid, report.when, stderr, report.raised, report.exit_call
        )
        self._evidence_changed(rank)
        if is_wrapped:
            self._tell_store_script_is_gone(rank, connection.pid)
            # The wrapper decides whether the rank has failed, but only once the script has gone.
            self._loop.after(self.linger, partial(self._kill_if_lingering, rank, connection))
        else:
            self._tell_store_rank_is_gone(rank)
        connection.answer()

    def _route_traceback(self, rank: Rank, raised: Raised, is_wrapped: bool) -> None:
        """Write a traceback to the rank's log, if any. The console gets it now, later, or never."""
        was_interrupted = raised.summary.startswith(("KeyboardInterrupt", "bdb.BdbQuit"))
        is_worth_showing = not raised.is_effect and not was_interrupted
        # A wrapper may carry on and succeed, and then no report would ever show the traceback.
        show_now = is_worth_showing and is_wrapped
        rank.process.stderr.add(raised.traceback.encode(), console=show_now)
        if is_worth_showing and not show_now:
            self.unshown[rank.number] = raised

    def _kill_if_lingering(self, rank: Rank, connection: RankConnection) -> None:
        if connection in self.connections.of(rank.number) and not rank.evidence.signalled:
            rank.evidence.script_was_killed_for_lingering()
            self._events.say(
                f"killing {name_rank(rank.number)}'s script, which has failed but does not exit"
            )
            tree.send([connection.pid], signal.SIGKILL)

    def _on_closed(self, rank: Rank, connection: RankConnection) -> None:
        is_wrapped = connection.pid != rank.process.pid
        self.terminal.give_back(rank.number, connection)
        crash_begins = connection.dump.find("Fatal Python error")
        if crash_begins >= 0:
            crash = connection.dump[crash_begins:]
            rank.process.drain()
            rank.process.stderr.add(crash.encode(), console=is_wrapped)
            stderr = rank.process.stderr.recent()
            rank.evidence.script_crashed(connection.pid, crash, self._loop.clock.now(), stderr)
            self._evidence_changed(rank)
        if is_wrapped:
            self._tell_store_script_is_gone(rank, connection.pid)

    def _evidence_changed(self, rank: Rank) -> None:
        if rank.evidence.failed and rank.number not in self._failed:
            self._failed.add(rank.number)
            self._events.emit(RankStateChanged(rank.number, "failed"))
        self._on_evidence(rank.evidence)

    def _tell_store_rank_is_gone(self, rank: Rank) -> None:
        """A rank counts as gone once its own script has failed, even if its process lingers."""
        how = causes.how_it_left(rank.evidence)
        self._store.add_exit(RankExit(rank.number, None, how, failed=rank.evidence.failed))

    def _tell_store_script_is_gone(self, rank: Rank, pid: int) -> None:
        """The rank itself stays, because its wrapper may start another script."""
        how = causes.how_it_left(rank.evidence)
        self._store.add_exit(RankExit(rank.number, pid, how, failed=rank.evidence.failed))
