"""Decides where a rank's TCPStore connects, and when the agent listens on MASTER_PORT for it.

A script may use MASTER_PORT for something else, before it makes a TCPStore or after it. So the
agent listens only at these times:

- While a master exists, as PyTorch's own server would.
- Once the master's rank has exited, which is rank 0 unless another rank has made a master.
- Once that rank connects to a store that nobody hosts, as a script written for torchrun may.

A client that has connected is served until the attempt ends, whether or not the agent listens.
"""

import contextlib
import resource
from collections.abc import Callable
from functools import partial

from oarlock import linux
from oarlock.env.addresses import is_local, is_loopback
from oarlock.env.values import LOOPBACK
from oarlock.launcher.agent.torch_store.server import Server
from oarlock.launcher.agent.torch_store.stores import Stores
from oarlock.launcher.agent.torch_store.table import describe_key
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.ranks.connections import RankConnection
from oarlock.launcher.ranks.reports import MakesStore, StorePlace
from oarlock.launcher.round import Round
from oarlock.text import duration

_ON_LOOPBACK = {LOOPBACK, "::1"}
_EVERYWHERE = {"0.0.0.0", "::"}
_LONG_WAIT = 30.0  # seconds
_MOST_WARNINGS = 10
# The store takes this many clients, and so many more for each rank of the job.
_CLIENTS = 4096
_CLIENTS_PER_RANK = 16
# The agent keeps this many files for other uses, and so many more for each rank and each host.
_OWN_FILES = 128
_FILES_PER_PEER = 10


class StoreHost:
    """Serves one attempt on one host. `hub` is the address and port of the job's hub, if any."""

    def __init__(
        self, loop: Loop, round: Round, hub: tuple[str, int] | None, say: Callable[[str], None]
    ) -> None:
        self._loop = loop
        self._master_addr = round.spec.master_addr
        self._port = round.ports.master
        self._hub = hub
        self._say = say
        self._warnings: set[str] = set()
        self._stores = Stores(self._update, self._warn)
        self._server: Server | None = None
        self._addresses = _addresses_for(self._master_addr)
        self._masters_rank = 0
        self._questions: list[RankConnection] = []  # Each is open while a master is being made.
        self._needs_no_master = False  # The agent listens even without one.
        has_rank_0 = not any(host.nprocs for host in round.hosts[: round.position])
        if has_rank_0:
            self._start_server(round)

    def place(self, question: RankConnection, store: MakesStore) -> StorePlace:
        """Say where a TCPStore that is being made should connect, and prepare for it."""
        if self._wants_hubs_port(store):
            host = self._master_addr
            store = store._replace(host=host, addresses=[host], port=self._port)
        if store.port != self._port or not store.is_known:
            return StorePlace(store.host, store.port, is_served=False)
        if not self._server or not any(map(is_local, store.addresses)):
            # A client finds out by itself whether the agent of another host has answered it.
            return StorePlace(store.host, store.port, is_served=not store.is_master)
        self._catch_up()
        if store.is_master:
            return StorePlace(store.host, store.port, self._serve_master(question, store))
        # If the process has a child, that may be about to host the store.
        is_alone = store.rank == self._masters_rank and not self._stores.has_master
        if is_alone and not linux.children_by_parent()[question.pid]:
            self._needs_no_master = True
            self._update()
        if self._addresses != _EVERYWHERE and self._addresses.isdisjoint(store.addresses):
            # PyTorch's own server would have answered on any of this host's addresses.
            return StorePlace(LOOPBACK, store.port, is_served=True)
        return StorePlace(store.host, store.port, is_served=True)

    def release_port(self) -> None:
        """Stop listening because a script is about to bind the port, unless a master has it."""
        self._needs_no_master = False
        self._catch_up()

    def on_exit(self, rank: int) -> None:
        if rank == self._masters_rank and self._server:
            self._needs_no_master = True
            self._catch_up()
            self._warn_of_long_wait(rank, set())

    def close(self) -> None:
        server, self._server = self._server, None
        if server:
            self._loop.unwatch(server.fileno())
            server.close()

    def _start_server(self, round: Round) -> None:
        """Make a server that does not listen yet, unless the agent may open too few files."""
        ranks = sum(host.nprocs for host in round.hosts)
        own_files = _OWN_FILES + _FILES_PER_PEER * (round.spec.host.size + len(round.hosts))
        wanted = _CLIENTS + _CLIENTS_PER_RANK * ranks
        linux.allow_descriptors(own_files + wanted)
        most_clients = min(wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - own_files)
        if most_clients >= _CLIENTS_PER_RANK * ranks:
            self._server = Server(most_clients, self._stores)
            self._loop.watch(self._server.fileno(), self._server.serve)

    def _wants_hubs_port(self, store: MakesStore) -> bool:
        """Say whether a store would try to bind the hub's port, or would connect to the hub.

        Under torchrun, the place where the hosts meet is also the store's.
        """
        if self._hub is None or store.port != self._hub[1]:
            return False
        hub_address = self._hub[0]
        if hub_address in store.addresses:
            return True
        return is_local(hub_address) and any(map(is_local, store.addresses))

    def _serve_master(self, question: RankConnection, store: MakesStore) -> bool:
        """Take the place of a master's server. Return False if the master must try its own."""
        assert self._server
        # Processes may elect a leader by seeing which of them gets the port.
        if self._stores.has_master and not store.is_multi_tenant:
            return False
        addresses = _addresses_for(self._master_addr, store.host)
        if addresses != self._addresses and not self._stores.has_master:
            self._addresses = addresses
            self._server.stop_listening()
        self._listen()
        if not self._server.is_listening:  # The script has the port.
            return False
        # Clients that came without a master may have been waiting for this one.
        self._stores.expect_master(store.world_size, store.is_for_group, self._needs_no_master)
        self._needs_no_master = False
        self._masters_rank = store.rank
        self._questions.append(question)
        return True

    def _catch_up(self) -> None:
        self._questions = [each for each in self._questions if each.is_open]
        self._stores.catch_up(masters_being_made=len(self._questions))
        self._update()

    def _update(self) -> None:
        if self._stores.has_master or self._needs_no_master:
            self._listen()
        elif self._server:
            self._server.stop_listening()

    def _listen(self) -> None:
        if self._server and not self._server.is_listening:
            with contextlib.suppress(OSError):
                self._server.listen(self._addresses, self._port)

    def _warn_of_long_wait(self, rank: int, earlier: set[bytes]) -> None:
        """A wait for a key that the rank should have set lasts until PyTorch's long timeout."""
        if not self._server:
            return
        keys = self._stores.awaited_keys()
        if keys & earlier and not self._loop.clock.paused:
            self._say(
                f"warning: rank {rank} has exited, and another has waited {duration(_LONG_WAIT)} "
                f"for the key {describe_key(min(keys & earlier))} in PyTorch's store"
            )
        else:
            self._loop.after(_LONG_WAIT, partial(self._warn_of_long_wait, rank, keys))

    def _warn(self, problem: str) -> None:
        if problem not in self._warnings and len(self._warnings) < _MOST_WARNINGS:
            self._warnings.add(problem)
            self._say(f"warning: PyTorch's store {problem}")


def _addresses_for(*hosts: str) -> set[str]:
    """Return where to listen for a store that goes by these names."""
    names = set(hosts) - {"localhost"}
    if all(map(is_loopback, names)):
        return _ON_LOOPBACK | names
    return _EVERYWHERE
