"""Lets living ranks drop all their groups together, and form them anew.

After an error or an interrupt the ranks are out of step: one is in the middle of a call that
another has not begun. Nothing can be trusted then, so everything is replaced. A *generation* is the
time from one `form_groups` to the next `drop_groups`. Each generation has its own PeerDirectory,
sockets, shared memory and communicators, and the store answers a group's requests from an earlier
one with Outdated. So no call can pair with a call of another generation. Users' keys are kept.

    try:
        train(group)
    except (Exception, KeyboardInterrupt):
        drop_groups("failed in training")  # The other ranks' calls raise PeerLost, and come here.
        form_groups()                      # `group` works again.

The Group objects stay the same, and each is given a new GroupState. `oarlock.init()` also forms the
groups if they have been dropped. Nothing drops them automatically: that is up to the caller.
"""

import contextlib
import gc
import os
import time
from collections.abc import Iterator
from typing import Protocol

from oarlock import interrupts
from oarlock.env.parallel import ParallelEnv
from oarlock.errors import Error
from oarlock.kernels.calls import Call, caller
from oarlock.kernels.cancellation import GroupDropped
from oarlock.kernels.peers.directory import INIT, Location, PeerDirectory
from oarlock.kernels.peers.members import Members
from oarlock.kernels.peers.monitor import Timeout
from oarlock.kernels.state import GroupState
from oarlock.rendezvous import api
from oarlock.rendezvous.store.client import RendezvousClient

_TIME_TO_END = 5.0  # The threads of a dropped generation are waited for at most this many seconds.
_FEW_GROUPS = 32  # So many unused groups may wait for the garbage collector.


class Renewable(Protocol):
    """What a registry needs from a Group."""

    _state: GroupState

    def _attach(self, state: GroupState) -> None: ...


class GroupRegistry:
    """The groups that this process has among the ranks of one store, across generations."""

    def __init__(self, store: RendezvousClient | None, location: Location) -> None:
        self.directory = PeerDirectory(store, location)
        self.timeout = Timeout()  # for forming the groups, and for those of `oarlock.init`
        self._has_begun = False  # to connect `directory`
        self._groups: interrupts.WeakList[Renewable] = interrupts.WeakList()
        self._groups_lock = interrupts.DeferringLock()
        self._collect_at = _FEW_GROUPS
        # `drop` never takes this lock, so it can free a thread that is waiting with the lock held.
        self._forming = interrupts.DeferringLock(patient=True)

    def add(self, group: Renewable) -> None:
        """Have a group formed again in later generations, for as long as somebody holds it."""
        with self._groups_lock:
            if all(known is not group for known in self._groups):
                self._groups.add(group)
        # A group and its shortcuts refer to each other, so only the garbage collector frees them.
        # The collector counts only objects, so unused groups could use up all file descriptors.
        if len(self.groups()) > self._collect_at:
            gc.collect()
            self._collect_at = 2 * len(self.groups()) + _FEW_GROUPS

    def groups(self) -> list[Renewable]:
        with self._groups_lock:
            return list(self._groups)

    def current_directory(self) -> PeerDirectory:
        return self.directory

    def open(self, timeout: Timeout) -> PeerDirectory:
        """Return a connected directory. If there is none, all ranks must call this together."""
        with self._forming:
            if self.directory.dropped is not None:
                self.form()
            elif not self.directory.peers:
                if self._has_begun:  # An earlier try timed out, or was interrupted.
                    self.directory.stop_listening(GroupDropped("another try has begun"))
                    self.directory = self.directory.successor()
                self._has_begun = True
                self._connect_groups(self.directory, timeout, INIT)
            return self.directory

    def drop(self, how: str) -> None:
        self._check_process()
        self.directory.drop(how)

    def form(self) -> None:
        self._check_process()
        with self._forming:
            previous = self.directory
            if self._has_begun or previous.dropped is not None:
                previous.drop("began to form its groups anew")
                previous.join(time.monotonic() + _TIME_TO_END)
            try:
                self._has_begun = True
                self.directory = previous.successor()
                self._connect_groups(self.directory, self.timeout, "form_groups()")
            except BaseException:
                self.directory.drop("could not form its groups")
                raise

    def move_to(self, store: RendezvousClient | None, location: Location, size: int) -> None:
        """Leave a dropped generation for the first one of another attempt, which has `size` ranks.

        If this rank's place has changed, its groups stay dropped, as their ranks are out of date.
        """
        with self._forming:
            previous = self.directory
            previous.release("outlived its attempt")
            previous.join(time.monotonic() + _TIME_TO_END)
            with self._groups_lock:
                kept = []
                for group in self._groups:
                    directory = group._state.members.directory
                    if (directory.rank, len(directory.peers)) == (location.rank, size):
                        kept.append(group)
                self._groups = interrupts.WeakList()
                for group in kept:
                    self._groups.add(group)
            self.directory = PeerDirectory(store, location)
            self._has_begun = False

    def _connect_groups(self, directory: PeerDirectory, timeout: Timeout, title: str) -> None:
        with self._groups_lock:
            groups = {group._state.members.name: group for group in self._groups}
        used_tcp = any(group._state.members.directory.uses_tcp for group in groups.values())
        directory.connect(timeout, list(groups), used_tcp, title)
        if any(peer.used_tcp for peer in directory.peers):
            directory.open_tcp(timeout)
        call = Call("form_groups", caller())
        # All ranks go through their groups in the same order, so they cannot wait in a circle.
        for name, group in sorted(groups.items()):
            old = group._state
            members = Members(directory, name, old.members.ranks, old.members.timeout)
            missing = directory.first_without(name, members.ranks)
            group._attach(GroupState(members, old.options, call, missing))

    def _check_process(self) -> None:
        if os.getpid() != self.directory.pid and len(self.directory.peers) != 1:
            raise Error("a forked child cannot drop or form its parent's groups")


_lock = interrupts.DeferringLock(patient=True)
_job: GroupRegistry | None = None
_private: GroupRegistry | None = None


def job_registry(*, from_the_start: bool = False, anew_in_child: bool = False) -> GroupRegistry:
    """Return the registry for the ranks of this process's job, joining its store if need be.

    A process joins in the job's present generation, or with `from_the_start` in its first.
    A forked child inherits its parent's registry, which refuses all use. With `anew_in_child` it
    gets one of its own instead, to take the parent's place in a framework's new default group.
    """
    global _job
    with _lock:
        if _job is None or (anew_in_child and _job.directory.pid != os.getpid()):
            _job = GroupRegistry(*_join_job(from_the_start))
        return _job


def enter_next_attempt() -> None:
    """Have the next `form_groups` meet the ranks of the attempt that the variables now describe."""
    global _private
    with _lock:
        _private = None
        if _job is not None:
            _job.move_to(*_join_job(from_the_start=True), ParallelEnv().world_size)


def _join_job(from_the_start: bool) -> tuple[RendezvousClient | None, Location]:
    place = ParallelEnv()
    if place.world_size == 1:
        return None, Location(0)
    store = api.connect()
    if from_the_start:
        store.generation = 0
    address = place.current_endpoint.rpartition(":")[0].strip("[]")
    return store, Location(place.rank, place.node_rank, address)


def private_registry(store: RendezvousClient | None, rank: int) -> GroupRegistry:
    """Make a registry for ranks that are not the job's, as those of `torch.multiprocessing` are.

    A framework has one default group at a time, so only the latest of these is dropped and formed.
    """
    global _private
    _private = GroupRegistry(store, Location(rank))
    return _private


@interrupts.defer
def drop_groups(how: str) -> None:
    """End the present generation. This waits for no other rank, and any thread may call it.

    On the other ranks, each wait in any group raises PeerLost. Its message has the words
    "rank N `how`", unless the rank sees shared memory or a socket close before the store tells it.
    On this rank, calls in progress, queued tasks and new calls raise GroupDropped until
    `form_groups`. Dropping again before that changes nothing, so a drop can safely be repeated.
    """
    # Peers may be waiting in `oarlock.init()` for a rank that has failed before it got there. Such
    # a rank belongs to the first generation, and must not end one that they have moved on to.
    job_registry(from_the_start=True).drop(how)
    if _private is not None:
        _private.drop(how)


def has_lost_a_rank() -> bool:
    """Say whether a rank is known to have left the job, so that `form_groups` cannot succeed."""
    directory = job_registry().directory
    if len(directory.peers) < 2:
        return False
    return bool(directory.monitor.exits_of(range(len(directory.peers))))


@contextlib.contextmanager
def limited_timeout(seconds: float) -> Iterator[None]:
    """In a block, have `form_groups` and the groups of `oarlock.init` wait at most this long."""
    timeout = job_registry().timeout
    before = timeout.seconds
    try:
        timeout.seconds = min(before, seconds)
        yield
    finally:
        timeout.seconds = before


def form_groups() -> None:
    """Make every group that this process holds work again, in a new generation. All ranks call it.

    It drops the groups first if that has not been done. If it fails, or is interrupted while it
    waits, it leaves them dropped, which fails it or the next call on the other ranks too. All can
    then try again. Once the ranks have met, signals are deferred until the groups are formed.

    A group that some member has freed, or never finished making, comes back without collectives.
    Arrays from `Group.empty` stay valid, but `all_reduce` copies them like any other array.
    """
    job_registry().form()
    if _private is not None:
        _private.form()
