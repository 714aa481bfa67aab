"""The public Store, and how a rank finds its job's store."""

import os

from oarlock import interrupts, limits
from oarlock.env.parallel import ParallelEnv
from oarlock.env.rank_id import RankId
from oarlock.rendezvous.store import messages
from oarlock.rendezvous.store.client import RendezvousClient
from oarlock.rendezvous.store.connection import Connection
from oarlock.rendezvous.store.wait import DEFAULT_TIMEOUT, check_timeout


class Store:
    """The keys, counters and barriers that a job's ranks share. Each attempt starts empty."""

    def __init__(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.timeout = check_timeout(timeout)
        self._client = connect(self.timeout)

    def set(self, key: str, value: bytes | str) -> None:
        """Set a key. Text is stored as UTF-8."""
        if isinstance(value, str):
            value = value.encode()
        if not isinstance(value, bytes | bytearray):
            raise TypeError(f"a value is bytes or text, not {type(value).__name__}")
        if len(value) > messages.MAX_VALUE:
            raise ValueError(
                f"the value for {key!r} has {len(value):,} bytes and the limit is "
                f"{messages.MAX_VALUE >> 20} MiB; send bulk data with broadcast"
            )
        self._client.connection.socket().ask(messages.Set(_checked(key), bytes(value)))

    def get(self, key: str, timeout: float | None = None) -> bytes:
        """Wait until some rank has set the key, and return its value."""
        request = messages.Get(_checked(key))
        return bytes(self._client.wait_for(f"get({key!r})", request, self._seconds(timeout)))

    def add(self, key: str, amount: int = 1) -> int:
        """Add to a counter that starts at 0, atomically, and return the new total."""
        if not hasattr(amount, "__index__") or not -(2**63) <= amount < 2**63:
            raise ValueError(f"the amount must be a 64-bit integer, not {amount!r}")
        request = messages.Add(_checked(key), int(amount))
        return int(self._client.connection.socket().ask(request, int))

    def barrier(self, name: str = "", timeout: float | None = None) -> None:
        """Wait until every rank has called it with this name. The name can then be used again."""
        request = messages.Barrier(None, _checked(name), None, [])
        self._client.wait_for(f"barrier({name!r})", request, self._seconds(timeout))

    def _seconds(self, timeout: float | None) -> float:
        if timeout is None:
            return self.timeout
        return check_timeout(timeout)


@interrupts.defer
@limits.explained()
def connect(timeout: float = DEFAULT_TIMEOUT) -> RendezvousClient:
    """Join the store of this process's job: its agent's, or else one that the ranks host."""
    place = ParallelEnv()
    address = os.environ.get(messages.ADDRESS_VARIABLE)
    if not address:
        from oarlock.rendezvous.standalone.join import join_own_job

        return RendezvousClient(join_own_job(place), timeout)
    if place.server_index is None:
        id = RankId("trainer", place.rank)
    else:
        id = RankId("server", place.server_index)
    return RendezvousClient(Connection(address, place.job_id, id.number), timeout)


def _checked(key: str) -> str:
    if not isinstance(key, str):
        raise TypeError(f"a key is text, not {type(key).__name__}")
    if len(key) > messages.MAX_KEY:
        raise ValueError(f"a key has at most {messages.MAX_KEY} characters, not {len(key):,}")
    return key
