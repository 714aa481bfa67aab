"""Where the servers are, which keys admit a trainer, and which processes have exited."""

import os

from oarlock.env import values
from oarlock.fleet.roles import SERVERS_VARIABLE, RoleInfo
from oarlock.rendezvous import api
from oarlock.rendezvous.keys import find_token, keys_from
from oarlock.rendezvous.sockets import find_unix
from oarlock.rendezvous.store.client import ExitFeed
from oarlock.rendezvous.store.messages import ADDRESS_VARIABLE, RankExit


class Network:
    """What a trainer or a server needs in order to reach the other side.

    If `oarlock launch` has planned the servers, the keys come from the job's own token, the agent
    reports exits, and servers on this host have Unix sockets. Otherwise the keys come from the
    user's token, and a closed connection is the only sign of an exit.
    """

    def __init__(self, role_info: RoleInfo) -> None:
        self.exit_feed: ExitFeed | None = None
        self.unix_addresses: dict[int, str] = {}  # for the servers on this host
        self._endpoints = role_info.server_endpoints
        self._exits: dict[int, RankExit] = {}
        store_address = os.environ.get(ADDRESS_VARIABLE)
        planned_endpoints = os.environ.get(SERVERS_VARIABLE, "").split(",")
        if store_address and planned_endpoints == self._endpoints:
            store = api.connect()
            self.keys = keys_from(store.token)
            self.exit_feed = store.exits()
            # Servers are reached as the store is, which is without a file where that is possible.
            store_address = find_unix(store_address) or store_address
            self.unix_addresses = _unix_addresses(os.path.dirname(store_address))
        else:
            self.keys = keys_from(find_token(os.environ))

    def host_and_port(self, server: int) -> tuple[str, int]:
        host, port = values.endpoint(self._endpoints[server])
        assert port
        return host, port

    def exits(self) -> dict[int, RankExit]:
        """Return the ranks that the agent has reported as gone so far, by their numbers."""
        if self.exit_feed is not None:
            for exit in self.exit_feed.poll():
                is_whole_rank = exit.pid is None and not exit.scope
                if is_whole_rank:
                    self._exits.setdefault(exit.rank, exit)
        return self._exits


def _unix_addresses(folder: str) -> dict[int, str]:
    """Return the addresses of this host's servers, in the agent's private folder of sockets."""
    servers = os.environ.get("OARLOCK_LOCAL_SERVERS", "").split(",")
    return {int(server): f"{folder}/server-{server}" for server in servers if server}
