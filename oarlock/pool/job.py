"""The caller's view of a pool's job: its session with the agent, and a link to each rank.

A thread for each rank reads what it sends. As in spawn/session.py, only background threads change
what is known here, and each change wakes whoever waits on the session.
"""

import _thread
import io
import os
import signal
import socket
import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from oarlock import interrupts, limits
from oarlock.env import addresses
from oarlock.env.cluster import Cluster
from oarlock.errors import Error, JobTimeout, RankFailed
from oarlock.kernels.peers.listener import PeerListener
from oarlock.launcher import events
from oarlock.launcher.failure import report
from oarlock.launcher.failure.outcome import HANGS, Failure
from oarlock.launcher.spawn import pickling, preparation
from oarlock.launcher.spawn.session import Session
from oarlock.pool import messages, server


class Link:
    """One process of one rank. Its replacement gets a new link."""

    def __init__(self, rank: int, connected: socket.socket) -> None:
        self.rank = rank
        self.connection = messages.Connection(connected, messages.ToCaller)
        self.ready: messages.Ready | None = None
        self.kept: messages.Kept | None = None
        self.is_lost = False
        self.is_new = True  # It has run none of the user's calls.
        self.call = -1  # This is the number of the call that it runs, if any.

    @property
    def state(self) -> str:
        if self.is_lost:
            return "lost"
        if self.call >= 0:
            return "running"
        return "idle"


class Reply:
    """What a rank has answered to a call."""

    def __init__(self, link: Link, message: Any, frames: list[bytearray]) -> None:
        self.link = link
        self.message: messages.Returned | messages.Failed = message
        self.frames = frames

    def value(self, classes: Sequence[type]) -> Any:
        """Unpickle what the rank has returned."""
        rank = self.link.rank
        try:
            return pickling.receive(io.BytesIO(self.frames[0]), classes, self.frames[1:])
        except Exception as error:
            if interrupts.is_interrupt(error):
                raise
            if cause := limits.explain(error):
                raise cause.within(f"the result of rank {rank} cannot be read") from error
            raise Error(
                f"what rank {rank} returned cannot be unpickled here ({error!r})"
            ) from error


class PoolJob:
    def __init__(self, settings: preparation.Settings) -> None:
        """Nothing is opened until `start`."""
        self.settings = settings
        self.size = settings.size
        self.session = Session(self.size, is_local=not settings.spec.cluster)
        self.session.on_change = self._on_change
        self.links: dict[int, Link] = {}
        self.replies: list[Reply] = []  # These are to the latest call, in the order of arrival.
        self.notices: deque[str] = deque()  # Whoever waits for the pool prints these.
        self.is_out_of_step = False  # The groups must be formed anew before the next call.
        self.default_group: Any = None  # This is PyTorch's, while it remains to be made again.
        self.last_call = -1
        self.is_closing = False
        self._listener: PeerListener | None = None

    def start(self) -> None:
        token = os.urandom(32)
        self._listener = PeerListener(token, server.CALLER, self._on_connection)
        try:
            invitation = server.Invitation(token, self._listener.address, 0)
            if cluster := self.settings.spec.cluster:
                port = self._listener.listen_on(_address_for(cluster))
                invitation = server.Invitation(token, cluster.master, port)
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
        attempt = self.session.attempt
        return len(links) == self.size and all(
            link.ready and link.ready.attempt == attempt and not link.is_lost for link in links
        )

    def wait(self, done: Callable[[], object], timeout: float | None = None) -> bool:
        """On a thread of the user's, wait and print what comes meanwhile. See `Session.wait`."""

        def print_and_check() -> object:
            is_done = done()
            while self.notices:
                print(f"oarlock: {self.notices.popleft()}", file=sys.stderr, flush=True)
            return is_done

        return self.session.wait(print_and_check, timeout)

    def tell_user(self, text: str) -> None:
        self.notices.append(text)
        self.session.notify()

    def end(self, *, gently: bool) -> None:
        """Begin to end the job. Ranks that are not ended `gently` get SIGTERM."""
        self.is_closing = True
        if gently and self.is_ready:
            for link in list(self.links.values()):
                link.connection.send(messages.Close())
        else:
            self.session.stop(signal.SIGTERM)

    def disown(self) -> None:
        """A forked child has no part in its parent's pool."""
        self.session.release()
        for link in self.links.values():
            link.connection.disown()

    def error_for(self, failure: Failure, more_facts: dict[str, str] | None = None) -> RankFailed:
        message = report.render_for_exception(failure, self.session.recording.key, more_facts)
        error = RankFailed(message)
        if failure.kind in HANGS:
            error = JobTimeout(message)
        error.rank = failure.rank
        error.exit_code = failure.exit_code
        return error

    def why_ended(self) -> Exception:
        """Return the error for a call that the job's end has cut short."""
        session = self.session
        if session.error:
            return session.error
        if self.is_closing:
            return Error("the pool was closed or restarted during this call")
        if session.outcome and session.outcome.failure:
            return self.error_for(session.outcome.failure)
        cause = "the death of its agent"
        if session.outcome and session.outcome.exit_code:
            cause = signal.Signals(session.outcome.exit_code - 128).name
        return Error(f"the pool was stopped by {cause}; restart() starts new ranks")

    # The rest runs on background threads.

    def _on_change(self, change: events.Change | None) -> None:
        if change is None:
            assert self._listener
            self._listener.close()
            for link in list(self.links.values()):
                link.connection.hang_up()

    def _on_connection(self, rank: int, connected: socket.socket) -> None:
        _thread.start_new_thread(self._read, (Link(rank, connected),))

    def _read(self, link: Link) -> None:
        self.links[link.rank] = link
        try:
            while True:
                self._on_message(link, *link.connection.receive())
        except EOFError:
            pass
        finally:
            link.is_lost = True
            link.connection.close()
            self.session.notify()

    def _on_message(self, link: Link, message: messages.ToCaller, frames: list[bytearray]) -> None:
        match message:
            case messages.Ready():
                link.ready = message
            case messages.Kept():
                link.kept = message
            case _:
                self.replies.append(Reply(link, message, frames))
                link.call = -1
        self.session.notify()


def _address_for(cluster: Cluster) -> str:
    """Return where to listen for the ranks of other hosts, which is where the hub does."""
    if cluster.master and addresses.is_local(cluster.master):
        return addresses.to_listen_on(cluster.master)
    return addresses.everywhere()
