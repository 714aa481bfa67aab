"""How trainers reach servers.

A message is a header in the rendezvous's protocol, and then one raw frame for each array. Both
sides have the model, so frames need no description.
"""

import os
from typing import Any, NamedTuple

import numpy as np

from oarlock.env import values
from oarlock.fleet.model import MAX_FRAME, Model
from oarlock.fleet.roles import RoleInfo
from oarlock.rendezvous import api
from oarlock.rendezvous.keys import find_token, keys_from
from oarlock.rendezvous.store.client import ExitFeed
from oarlock.rendezvous.store.messages import ADDRESS_VARIABLE, RankExit

MAX_IDS = 1 << 24  # of one table, in one request
MAX_HEADER = 4 << 20
MAX_MESSAGE = MAX_FRAME + 1024  # CURVE adds some


class TrainingConfig(NamedTuple):
    """What all of a job's processes must agree on."""

    seat: RoleInfo
    model: Model
    mode: str

    def lines(self) -> list[str]:
        counts = f"{self.seat.workers} trainers and {len(self.seat.server_endpoints)} servers"
        return [counts, f"{self.mode} mode", *map(str, self.model.values()), "no more parameters"]


class Network:
    """Servers that `oarlock launch` has planned use its token, its news and its Unix sockets."""

    def __init__(self, seat: RoleInfo) -> None:
        self._endpoints = seat.server_endpoints
        planned = os.environ.get("PADDLE_PSERVERS_IP_PORT_LIST", "").split(",") == self._endpoints
        agent = os.environ.get(ADDRESS_VARIABLE, "") if planned else ""
        self.exit_feed: ExitFeed | None = None
        self._exits: dict[int, RankExit] = {}
        if agent:
            store = api.connect()
            self.exit_feed = store.exits()
            self.keys = keys_from(store.token)
        else:
            self.keys = keys_from(find_token(os.environ))
        near = os.environ.get("OARLOCK_LOCAL_SERVERS", "").split(",") if agent else []
        self.local = {int(n): f"{os.path.dirname(agent)}/server-{n}" for n in near if n}

    def exits(self) -> dict[int, RankExit]:
        """Return the ranks that the agent has reported as gone so far, by their numbers."""
        if self.exit_feed:
            for exit in self.exit_feed.poll():
                if exit.pid is None and not exit.scope:
                    self._exits.setdefault(exit.rank, exit)
        return self._exits

    def place(self, server: int) -> tuple[str, int]:
        host, port = values.endpoint(self._endpoints[server])
        assert port
        return host, port


def array_from(frame: Any, dtype: Any, *shape: int) -> Any:
    """ZeroMQ packs small frames together, where they may be unaligned."""
    try:
        return np.require(np.frombuffer(frame, dtype).reshape(shape), requirements="A")
    except ValueError:
        raise ValueError(
            f"a frame of {len(frame):,} bytes is no {np.dtype(dtype)}{list(shape)}"
        ) from None


def check_count(name: str, count: int, row_bytes: int) -> None:
    if count > (limit := min(MAX_IDS, MAX_FRAME // row_bytes)):
        raise ValueError(
            f"{count:,} ids of {name} are more than the {limit:,} that a server takes at once; "
            "use a smaller batch, or more servers"
        )
