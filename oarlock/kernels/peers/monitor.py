"""Turns a call that cannot finish into an error that says why. Every backend uses it.

A rank can leave the whole job, or it can give up on one *scope*. The store passes both on to the
other ranks, as a RankExit. A scope is one of these:

- a group's name, when the rank has abandoned one of that group's collectives;
- its messages to or from one rank, when it has stopped in the middle of a message;
- EXITING, when its script has ended and so will make no new recv;
- the nccl backend's FINISHED, when all of its work on the GPU is done.
"""

import contextlib
import copy
import math
import os
import socket
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from oarlock import interrupts
from oarlock.errors import Error
from oarlock.kernels.calls import Call
from oarlock.kernels.cancellation import GroupDropped, raise_if_cancelled
from oarlock.kernels.peers.streams import Streams
from oarlock.rendezvous.store import messages
from oarlock.rendezvous.store.client import ExitFeed, RendezvousClient
from oarlock.rendezvous.store.messages import RankExit
from oarlock.rendezvous.store.ranges import Ranges, from_ranges, to_ranges
from oarlock.rendezvous.store.wait import DEFAULT_TIMEOUT, Wait

WHOLE_JOB = ""  # This is the scope of a rank that has exited.

# These are values for `drained_at`; see CallMonitor.tick.
TRUST_EXITS = math.inf
IGNORE_EXITS = -math.inf

# Reading the store's socket costs as much as a small call. So a call that starts reads it only if
# the last reading is this many seconds old. In return, a rank that has abandoned a call lets
# several times as long pass before it goes on, and no call that starts after that can be unaware.
_REFRESH_AFTER = 0.004
_TIME_TO_BE_HEARD = 0.03

# Where no connection shows the end of a rank's bytes, they get so many seconds after its exit.
_LAG_BETWEEN_HOSTS = 1.0

_CUT_OFF = "cannot be reached, as the link between its host and this one is cut"


class Timeout:
    """How long calls wait for a rank. A group shares one with the groups that are made from it."""

    def __init__(self, seconds: float = DEFAULT_TIMEOUT) -> None:
        self.seconds = seconds


class _HeardExit(NamedTuple):
    exit: RankExit
    heard_at: float


class PeerMonitor:
    """Knows which ranks have exited or given up in one generation, for all groups and threads."""

    def __init__(self, store: RendezvousClient) -> None:
        self.lock = interrupts.DeferringLock()  # It guards the socket, which threads share.
        self.generation = store.generation
        self.closed_by: GroupDropped | None = None
        self._feed: ExitFeed = store.exits()
        self.socket = self._feed.socket
        self.streams = Streams(looks_for_cuts=not self.socket.has_agent)
        self._lag = 0.0
        self._exits: dict[tuple[int, str], _HeardExit] = {}  # by rank and scope
        self._first_to_give_up: dict[str, int] = {}  # by scope
        self._refresh_at = 0.0
        self._gave_up_at = -math.inf
        self.listen()  # The store sends exits only to those who have asked for them.

    def introduce(self, table: int, spans_hosts: bool) -> None:
        """Learn which table names each rank's process. Exits of other processes do not count."""
        self._feed.table = table
        if spans_hosts:
            self._lag = _LAG_BETWEEN_HOSTS

    @property
    def ended_by(self) -> RankExit | None:
        """The rank that has ended this generation and how it did so, if that is known."""
        return self._feed.ended_by

    def give_up(self, scope: str, how: str) -> None:
        """Fail the other ranks' waits for this rank in a scope, with the words "rank N `how`"."""
        # If the store does not answer, the job is over anyway.
        with self.lock, contextlib.suppress(Error):
            if self.closed_by is None:
                self.socket.ask(messages.GiveUp(self.generation, scope, how, os.getpid()))
                self._gave_up_at = time.monotonic()

    def wait_to_be_heard(self, since: float | None = None) -> None:
        """Give the other ranks time to hear what this rank told the store at the time `since`.

        By default that is the time of the last `give_up`.
        """
        if since is None:
            since = self._gave_up_at
        time.sleep(max(0.0, since + _TIME_TO_BE_HEARD - time.monotonic()))

    def exits_of(
        self, ranks: Sequence[int], scopes: Sequence[str] = (), drained_at: float = TRUST_EXITS
    ) -> list[RankExit]:
        """Return the exits of those `ranks` that have left the job, or one of the scopes.

        An exit counts only if the rank's last bytes, in the first scope, came before `drained_at`.
        """
        found: list[RankExit] = []
        if not self._exits:
            return found
        for rank in ranks:
            for scope in WHOLE_JOB, *scopes:
                heard = self._exits.get((rank, scope))
                if heard is not None:
                    if self._last_bytes_at(heard, scopes) <= drained_at:
                        found.append(heard.exit)
                    break
        return found

    def has_exited(self, rank: int) -> bool:
        return (rank, WHOLE_JOB) in self._exits

    def gave_up(self, rank: int, scope: str) -> bool:
        return (rank, scope) in self._exits

    def first_to_give_up(self, scope: str) -> int | None:
        """Return a rank that has given up on the scope or has ended the generation, if any has."""
        self.refresh()
        if self._feed.ended_by is not None:
            return self._feed.ended_by.rank
        return self._first_to_give_up.get(scope)

    def refresh(self) -> None:
        """Before a call starts, make sure that the knowledge of other ranks is recent."""
        if time.monotonic() >= self._refresh_at:
            with self.lock:
                if self.listen():
                    self.catch_up()

    def listen(self) -> bool:
        """Take in the exits that have arrived, and say whether there were any. Hold the lock."""
        if self.closed_by is not None:
            raise copy.copy(self.closed_by)
        now = time.monotonic()
        exits = self._feed.poll()
        for exit in exits:
            self._exits.setdefault((exit.rank, exit.scope), _HeardExit(exit, time.monotonic()))
            self._first_to_give_up.setdefault(exit.scope, exit.rank)
        self._refresh_at = now + _REFRESH_AFTER
        return bool(exits)

    def catch_up(self) -> None:
        """Take in every exit that the store knows of, which takes a round trip. Hold the lock."""
        self.listen()
        while True:
            self.socket.ask(messages.Ping())  # The store answers this after the request for exits.
            if not self.listen():
                return

    def close(self, error: GroupDropped) -> None:
        """Have every wait of this process raise the error at its next tick."""
        with self.lock:
            self.closed_by = error
            self._refresh_at = 0.0
            self.socket.close()

    def _last_bytes_at(self, heard: _HeardExit, scopes: Sequence[str]) -> float:
        """Return by when all that a rank sent before its exit had come. That may be in future."""
        exit, heard_at = heard
        if exit.failed:  # The job is stopping, so a prompt error matters more than the last bytes.
            return heard_at + self._lag / 20
        due_at = heard_at + self._lag
        if exit.scope != WHOLE_JOB or not scopes or not self._lag:
            return due_at
        ended_at = self.streams.ended_at(exit.rank, scopes[0], heard_at)
        if ended_at is None:
            return math.inf
        return max(due_at, ended_at)


class CallMonitor:
    """Watches over one call's wait for other ranks. All ranks here are numbered as in the job.

    The call fails if a rank that it waits for leaves the job or one of the `scopes`.

    A collective also gives its group's `members` and the number of its `step`, if it may be waiting
    for a rank that only passes on what a third rank has yet to send. The waiters then tell the
    store how far they have come in the first of the scopes, which reveals who is really absent.
    """

    def __init__(
        self,
        peers: PeerMonitor,
        call: Call,
        timeout: Timeout,
        scopes: Sequence[str],
        members: Sequence[int] = (),
        step: int = 0,
    ) -> None:
        self.problem = ""  # If this is set, a timeout says it instead of who did not arrive.
        self._peers = peers
        self._call = call
        self._timeout = timeout
        self._scopes = scopes
        self._members = members
        self._step = step
        self._asks_who_is_behind = step > 0  # shm needs no store for this, and gives no step.
        self._wait: Wait | None = None

    @property
    def title(self) -> str:
        return f"{self._call} at {self._call.place}"

    def follow(self, rank: int, connection: socket.socket) -> None:
        """Name the connection that brings a rank's bytes, to this call and to all like it."""
        self._peers.streams.add(rank, self._scopes[0], connection)

    def tick(self, awaited: Callable[[], Sequence[int]], drained_at: float = TRUST_EXITS) -> None:
        """Raise an error if the wait is hopeless or has timed out. Call this often while waiting.

        `awaited` returns the ranks that the call is waiting for. A rank that has exited may have
        sent its part first, so its exit counts only if its last bytes came before `drained_at`, the
        time at which the caller last found nothing to read.
        """
        interrupts.deliver()
        raise_if_cancelled()
        peers = self._peers
        with peers.lock:
            # This comes before `awaited`, because a rank may arrive and then leave.
            peers.listen()
            if self._wait is None and self._asks_who_is_behind:
                peers.socket.notify(messages.Reached(peers.generation, self._scopes[0], self._step))
            wait = self._start_waiting()
            ranks = awaited()
            if not ranks:
                return
            self._raise_if_lost(wait, ranks, drained_at)
            if wait.is_due():
                self._check(wait, ranks)

    def _check(self, wait: Wait, awaited: Sequence[int]) -> None:
        problem = self.problem
        for rank in awaited:
            if self._peers.streams.is_cut(rank, self._scopes[0]):
                # As under an agent, a timeout of the user's choice also limits an outage.
                if self._timeout.seconds == DEFAULT_TIMEOUT:
                    raise wait.lost([RankExit(rank, None, _CUT_OFF)])
                problem = f"rank {rank} {_CUT_OFF}"
        wait.check(self._find_absent(awaited), problem)

    def _raise_if_lost(self, wait: Wait, awaited: Sequence[int], drained_at: float) -> None:
        peers = self._peers
        if peers.ended_by is not None:
            raise wait.lost(self._failed_members() or [peers.ended_by])
        left = peers.exits_of(awaited, self._scopes, drained_at)
        # A failure stops the job, so there is no time for each waiter to fail the next in turn.
        any_has_failed = self._asks_who_is_behind and self._failed_members(drained_at)
        if not left and not any_has_failed:
            return
        # A rank that merely gave up may have done so because of an absent one, which is then the
        # rank to name. If that one is still alive, the wait goes on until its own timeout.
        causes = peers.exits_of(self._find_absent(awaited), self._scopes)
        if not causes:
            causes = [exit for exit in left if exit.scope == WHOLE_JOB]
        if causes:
            raise wait.lost(causes)

    def exits_of(self, ranks: Sequence[int], drained_at: float) -> list[RankExit]:
        """Return the exits for which `tick` would fail a wait for these ranks."""
        return self._peers.exits_of(ranks, self._scopes, drained_at)

    def lose(self, rank: int, how: str) -> NoReturn:
        """Raise PeerLost for a rank that cannot do its part, whatever the store knows of it."""
        with self._peers.lock:
            raise self._start_waiting().lost([RankExit(rank, None, how)])

    def refuse_to_start(self, rank: int, how: str) -> NoReturn:
        """Raise PeerLost for a call that must not start, because a rank has given up.

        If the store knows a deeper cause than "rank `rank` `how`", the error names that instead.
        """
        peers = self._peers
        with peers.lock:
            peers.catch_up()
            causes = peers.exits_of(self._members)
            if not causes and peers.ended_by is not None:
                causes = [peers.ended_by]
            if not causes:
                causes = peers.exits_of([rank], self._scopes) or [RankExit(rank, None, how)]
            raise self._start_waiting().lost(causes)

    def report_mismatch(self, at_fault: Sequence[int]) -> None:
        with self._peers.lock:
            self._start_waiting().report("mismatch", at_fault)

    def finish(self) -> None:
        """Report that the wait is over. The next tick begins a new wait, with a new deadline."""
        wait = self._wait
        if wait is not None:
            with self._peers.lock:
                self._wait = None
                if self._peers.closed_by is None:
                    wait.done()

    def _start_waiting(self) -> Wait:
        if self._peers.closed_by is not None:
            raise copy.copy(self._peers.closed_by)
        if self._wait is None:
            self._wait = Wait(self._peers.socket, self.title, self._timeout.seconds)
        return self._wait

    def _failed_members(self, drained_at: float = TRUST_EXITS) -> list[RankExit]:
        exits = self._peers.exits_of(self._members, drained_at=drained_at)
        return [exit for exit in exits if exit.failed]

    def _find_absent(self, awaited: Sequence[int]) -> list[int]:
        """Return the ranks that hold up the call. They may not be the ones that it waits for."""
        if not self._asks_who_is_behind:
            return list(awaited)
        peers = self._peers
        members = to_ranges(self._members)
        question = messages.FindBehind(peers.generation, self._scopes[0], self._step, members)
        behind = from_ranges(peers.socket.ask(question, Ranges) or [])
        return [rank for rank in behind if rank in awaited] or behind or list(awaited)
