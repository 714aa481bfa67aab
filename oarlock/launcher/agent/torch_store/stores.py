"""Gives each client its table of keys, and knows whether the store still has a master.

A *master* is a TCPStore object that would have run the server. It is usually rank 0's. PyTorch's
own server ends with that object, so the next master begins with no keys. The same holds here,
except that the old table lives on for the clients that still have it.

A rank's bootstrap speaks to this module through three keys that are in no table.
"""

from collections.abc import Callable

from oarlock.launcher.agent.torch_store import wire
from oarlock.launcher.agent.torch_store.server import Connection
from oarlock.launcher.agent.torch_store.table import Table
from oarlock.launcher.agent.torch_store.wire import Operation, Request

_IS_OURS = b"/oarlock/served"  # A check finds this key here, and in no server of PyTorch's.
_ALL_CLIENTS = b"/oarlock/clients"  # A master waits for this, until its clients have connected.
_OWN_GROUP = b"/oarlock/group"  # init_process_group waits for this, until its master has come.
_ARRIVALS = b"init/"  # PyTorch's client adds 1 to this key if it was given a world size.

_GROUP_PREFIX = b"/default_pg/"  # The keys of the default group and its subgroups begin so.


class Stores:
    """`on_change` is called whenever a master has gone."""

    def __init__(self, on_change: Callable[[], None], on_trouble: Callable[[str], None]) -> None:
        self.on_trouble = on_trouble
        self._on_change = on_change
        self._current = Table()  # New clients get this one.
        self._tables: dict[Connection, Table] = {}
        self._masters: dict[Connection, bool] = {}  # This says if each is a default group's.
        self._expected_masters = 0  # These have been announced, and have yet to connect.
        self._arrivals = 0  # So many of the current table's clients were given a world size.
        # These two describe the latest master.
        self._world_size = 0
        self._is_for_group = False
        # The current table's default group lacks this many ranks. It is None without such a group.
        self._places_left: int | None = None

    @property
    def has_master(self) -> bool:
        return bool(self._masters or self._expected_masters)

    def expect_master(self, world_size: int, is_for_group: bool, keep_keys: bool) -> None:
        """Prepare for a master, which will wait for `world_size` clients, itself included."""
        if is_for_group and self._places_left is not None:
            # The last default group is over, even if a DDP model still refers to its store. Its
            # keys have the same names as the new group's, and would mislead the ranks.
            self._masters = {each: False for each in self._masters if not self._masters[each]}
            keep_keys = False
            if self.has_master:  # The table stays for another master, such as RPC's.
                self._current.delete_all(_GROUP_PREFIX)
        if not self.has_master and not keep_keys:
            self._current = Table()
            self._arrivals = 0
            self._places_left = None
        self._expected_masters += 1
        self._is_for_group = is_for_group
        self._world_size = world_size
        if is_for_group:
            self._places_left = world_size - 1
            for connection, table in list(self._tables.items()):
                if table.awaited.get(connection) == {_OWN_GROUP}:
                    self._admit_to_group(connection)

    def awaited_keys(self) -> set[bytes]:
        return {key for each, table in self._tables.items() for key in table.awaited.get(each, ())}

    def catch_up(self, masters_being_made: int) -> None:
        """Notice any master that has failed or just gone, without waiting for the event loop."""
        self._expected_masters = min(self._expected_masters, masters_being_made)
        for master in list(self._masters):
            while master.serve():
                pass

    # The server calls the next three methods.

    def on_connected(self, connection: Connection) -> None:
        self._tables[connection] = self._current

    def on_request(self, connection: Connection, request: Request) -> None:
        table = self._tables[connection]
        if request == (Operation.CHECK, [[_IS_OURS]]):
            connection.reply(wire.PRESENT)
        elif request == (Operation.WAIT, [[_OWN_GROUP]]):
            self._admit_to_group(connection)
        elif request == (Operation.WAIT, [[_ALL_CLIENTS]]):
            self._expected_masters = max(0, self._expected_masters - 1)
            self._masters[connection] = self._is_for_group
            table.wait(connection, {_ALL_CLIENTS})
            self._count_arrivals(0)
        else:
            table.handle(connection, request)
            if request == (Operation.ADD, [_ARRIVALS, 1]) and table is self._current:
                self._count_arrivals(1)

    def on_closed(self, connection: Connection) -> None:
        self._tables.pop(connection).forget(connection)
        if connection in self._masters:
            del self._masters[connection]
            self._on_change()

    def _admit_to_group(self, connection: Connection) -> None:
        """Let a rank's init_process_group go on, unless it belongs to a group that is yet to come.

        A rank may destroy its group and begin the next while rank 0 is still in the old one. It
        would then read the addresses that the ranks had in the old group.
        """
        table = self._tables[connection]
        if self._places_left == 0:
            table.wait(connection, {_OWN_GROUP})
            return
        if self._places_left is not None:
            self._places_left -= 1
        if table is not self._current:
            table.forget(connection)
            self._tables[connection] = self._current
            self._count_arrivals(1)
        self._current.wait(connection, set())

    def _count_arrivals(self, more: int) -> None:
        self._arrivals += more
        if self._arrivals >= self._world_size:
            self._current.wake(_ALL_CLIENTS)
