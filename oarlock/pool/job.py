"""The caller's view of a pool's job: its session with the agent, and a link to each rank.

A thread for each rank reads its control messages, and the session's thread brings the events of
the agent. Each change that they make wakes whoever waits on the session.
"""

import _thread
import os
import signal
import socket
import sys
from collections import deque
from collections.abc import Callable

from oarlock import linux
from oarlock.env import addresses
from oarlock.env.cluster import Cluster
from oarlock.env.rank_id import name_rank
from oarlock.errors import Error, SettingError
from oarlock.kernels.peers.listener import PeerListener
from oarlock.launcher import events, requests
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.failure.report import UNLIMITED_RESTARTS
from oarlock.launcher.spawn import pickling, preparation
from oarlock.launcher.spawn.job import error_for
from oarlock.launcher.spawn.session import Session
from oarlock.pool import groups, messages, packing, server
from oarlock.pool.connection import CALLER, Connection, Invitation
from oarlock.pool.links import Link

_MOST_FAILED_STARTS = 3
_LONGEST_SOURCES = 1 << 20  # Source with more characters than this is mostly data.
_STUCK = "did not stop when it was interrupted, and was killed"
_LINGERING = 2.0  # A rank that has hung up is killed if it is still there after so many seconds.


class PoolJob:
    def __init__(self, settings: preparation.Settings) -> None:
        """Nothing is opened until `start`."""
        if settings.spec.host.roles.servers:
            raise SettingError("a pool has no parameter servers", "use spawn() for those")
        if "max_restarts" not in settings.spec.sources:
            settings.flags.append(("max-restarts", str(UNLIMITED_RESTARTS)))
        self.settings = settings
        self.size = settings.size
        self.session = Session(self.size, is_local=not settings.spec.cluster)
        self.session.on_change = self._on_change
        self.packer = packing.Packer()
        self.links: dict[int, Link] = {}
        self.is_out_of_step = False  # The groups must be formed anew before the next call.
        self.groups: groups.Held | None = None  # These remain to be made by a repair.
        self.unseen_failure = ""  # This is the report of a submitted call.
        self.last_step = -1
        self.flushes_asked = 0
        self.flushes_done = 0
        self.waits: list[events.RankWaiting] = []
        self.was_disrupted = False  # A rank has been lost, and no call has waited for the next.
        self._attempt = 0  # The ranks are in this attempt, or on their way to it.
        self._failed_starts = _MOST_FAILED_STARTS - 1  # The pool's very first start has one try.
        self._losses: deque[events.Restarting] = deque()  # The user has yet to hear of these.
        self._notices: deque[str] = deque()
        self._sources: dict[str, list[str]] = {}
        self._failure: Failure | None = None  # For this, we have stopped the job.
        self._is_closing = False
        self._unpaired: dict[int, Connection] = {}  # A rank has yet to make its other one.
        self._listener: PeerListener | None = None

    def start(self) -> None:
        linux.allow_descriptors(3 * self.size + 256)
        token = os.urandom(32)
        self._listener = PeerListener(token, CALLER, self._on_connection)
        try:
            invitation = Invitation(token, self._listener.address, 0)
            if cluster := self.settings.spec.cluster:
                port = self._listener.listen_on(_address_for(cluster))
                invitation = Invitation(token, cluster.master, port)
            call = pickling.Call(server.serve, (invitation,), {})
            launch, _ = preparation.prepare(self.settings, call, "Pool")
            self.session.start(launch._replace(caller=launch.caller._replace(is_pool=True)))
        except BaseException:
            self._listener.close()
            raise
        finally:
            self._listener.start()  # Its thread also closes it.

    @property
    def is_ready(self) -> bool:
        """Say whether every rank is there, and has joined the latest attempt."""
        links = list(self.links.values())
        return len(links) == self.size and all(
            link.place.attempt == self._attempt and not link.is_lost and not link.is_leaving
            for link in links
        )

    @property
    def is_disrupted(self) -> bool:
        return self.was_disrupted or not self.is_ready

    def await_restart(self, give_up: Callable[[], object]) -> None:
        """After a disruption, wait until the agent has said what has happened."""

        def gone() -> list[Link]:
            links = [link for link in list(self.links.values()) if link.is_lost or link.is_leaving]
            return [link for link in links if link.place.attempt >= self._attempt]

        if not self.wait_quietly(lambda: not gone() or give_up(), _LINGERING):
            lingering = [link for link in gone() if link.is_lost]
            self.session.request(requests.KillRanks([link.rank for link in lingering]))
            self.wait_quietly(lambda: not gone() or give_up())

    def take_losses(self) -> list[events.Restarting]:
        return [self._losses.popleft() for _ in range(len(self._losses))]

    def share_sources(self, sources: dict[str, list[str]]) -> None:
        """Let the agent show these lines in stacks, and in the report of a crash."""
        if sources and sources != self._sources:
            self._sources = sources
            if sum(len(line) for lines in sources.values() for line in lines) < _LONGEST_SOURCES:
                self.session.request(requests.AddSources(sources))

    def wait_quietly(self, done: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait without printing, until `done()` or the job's end. Return False at the timeout."""
        return self.session.wait(done, timeout, prints=False)

    def wait(self, done: Callable[[], object], timeout: float | None = None) -> bool:
        """On a thread of the user's, wait and print what comes meanwhile. See `Session.wait`."""

        def print_and_check() -> object:
            is_done = done()
            while self._notices:
                print(f"oarlock: {self._notices.popleft()}", file=sys.stderr, flush=True)
            return is_done

        return self.session.wait(print_and_check, timeout)

    def tell_user(self, text: str) -> None:
        """The next thread that waits for the pool prints this, within a moment."""
        self._notices.append(text)

    def tell_of_unseen_failure(self) -> None:
        if text := self.unseen_failure:
            self.unseen_failure = ""
            self.tell_user(f"nobody has asked for the result of a submitted call, in which {text}")

    def end(self, *, gently: bool) -> None:
        """Begin to end the job. Ranks that are not ended `gently` get SIGTERM."""
        self._is_closing = True
        if gently and self.is_ready:
            for link in list(self.links.values()):
                link.calls.send(messages.Close())
        else:
            self.session.stop(signal.SIGTERM)

    def disown(self) -> None:
        """A forked child has no part in its parent's pool."""
        self.session.release()
        for link in self.links.values():
            link.calls.disown()
            link.control.disown()

    def why_ended(self) -> Exception:
        """Return the error for a call that the job's end has cut short."""
        session = self.session
        if session.error:
            return session.error
        if failure := self._failure or (session.outcome and session.outcome.failure):
            facts = {"pool": "has ended, and its variables are lost; restart() starts new ranks"}
            return error_for(failure, session.recording.key, facts)
        if self._is_closing:
            return Error("the call was stopped, as the pool was closed or restarted")
        cause = "the death of its agent"
        if session.outcome and session.outcome.exit_code:
            cause = signal.Signals(session.outcome.exit_code - 128).name
        return Error(f"the pool was stopped by {cause}; restart() starts new ranks")

    # The rest runs on background threads.

    def _on_change(self, change: events.Change | None) -> None:
        match change:
            case events.OutputFlushed(number):
                self.flushes_done = max(self.flushes_done, number)
            case events.WaitsListed(waits):
                self.waits = waits
            case events.Restarting():
                self._on_restart(change)
            case None:
                assert self._listener
                self._listener.close()
                for link in list(self.links.values()):
                    link.hang_up()

    def _on_restart(self, restarting: events.Restarting) -> None:
        self._disrupt()
        links = list(self.links.values())
        if sum(link.place.attempt >= self._attempt for link in links) == self.size:
            self._failed_starts = 0
        else:
            self._failed_starts += 1
        if self._failed_starts == _MOST_FAILED_STARTS:
            self._failure = restarting.failure
        if self._failure or self._is_closing:
            self.session.stop(signal.SIGTERM)
            return
        for link in links:
            # The connection to a host that cannot be reached does not end by itself.
            if link.rank not in restarting.kept and link.place.attempt <= self._attempt:
                link.is_lost = True
                link.hang_up()
                failure = restarting.failure
                if failure and failure.rank == link.rank and link.was_stuck:
                    failure.summary = f"{name_rank(link.rank)} {_STUCK}"
        replaced = [rank for rank in range(self.size) if rank not in restarting.kept]
        self._losses.append(restarting._replace(replaced=replaced))
        self._attempt += 1

    def _disrupt(self) -> None:
        self.is_out_of_step = True
        self.was_disrupted = True

    def _on_connection(self, number: int, connected: socket.socket) -> None:
        rank, is_control = divmod(number, 2)
        if not is_control:
            self._unpaired[rank] = Connection(connected, messages.CallsToCaller)
        elif calls := self._unpaired.pop(rank, None):
            control = Connection(connected, messages.ControlToCaller)
            _thread.start_new_thread(self._read, (rank, calls, control))

    def _read(self, rank: int, calls: Connection, control: Connection) -> None:
        link = None
        try:
            link = self.links[rank] = Link(rank, calls, control, control.receive()[0])
            while True:
                self.session.notify()
                self._on_message(link, control.receive()[0])
        except EOFError:
            pass
        finally:
            if link and not link.is_lost and self.links[rank] is link:
                self._disrupt()
                link.is_lost = True
            calls.close()
            control.close()
            self.session.notify()

    def _on_message(self, link: Link, message: messages.ControlToCaller) -> None:
        match message:
            case messages.Ready():
                link.place = message
                link.is_leaving = False
            case messages.Leaving():
                self._disrupt()
                link.is_leaving = True
                link.calls.send(messages.Rejoin())
            case messages.Located():
                link.located = message
                link.owes_location = False
            case messages.Kept():
                link.kept = message


def _address_for(cluster: Cluster) -> str:
    """Return where to listen for the ranks of other hosts, which is where the hub does."""
    if cluster.master and addresses.is_local(cluster.master):
        return addresses.to_listen_on(cluster.master)
    return addresses.everywhere()
