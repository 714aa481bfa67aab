"""A rank's side of the rendezvous."""

import os
from collections.abc import Sequence
from typing import Any

from oarlock.env.parallel import ParallelEnv
from oarlock.env.rank_id import RankId, name_ranks
from oarlock.rendezvous import protocol
from oarlock.rendezvous.protocol import RankExit
from oarlock.rendezvous.store.connection import Connection
from oarlock.rendezvous.store.wait import DEFAULT_TIMEOUT, Wait, check_timeout


class Store:
    """The keys, counters and barriers that a job's ranks share. Each attempt starts empty."""

    def __init__(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.timeout = check_timeout(timeout)
        self._connection = _connect(ParallelEnv())
        self._connection.line()

    @classmethod
    def _over(cls, connection: Connection, timeout: float) -> "Store":
        """For ranks whose variables say nothing of them."""
        store = cls.__new__(cls)
        store.timeout, store._connection = check_timeout(timeout), connection
        connection.line()
        return store

    def set(self, key: str, value: bytes | str) -> None:
        """Text is stored as UTF-8."""
        data = value.encode() if isinstance(value, str) else value
        if not isinstance(data, bytes | bytearray):
            raise TypeError(f"a value is bytes or text, not {type(value).__name__}")
        if len(data) > protocol.MAX_VALUE:
            raise ValueError(
                f"the value for {key!r} has {len(data):,} bytes and the limit is "
                f"{protocol.MAX_VALUE >> 20} MiB; send bulk data with broadcast"
            )
        self._connection.line().ask("set", _checked(key), data)

    def get(self, key: str, timeout: float | None = None) -> bytes:
        """Waits until some rank has set the key."""
        return bytes(self._wait(f"get({key!r})", timeout, "get", key))

    def add(self, key: str, amount: int = 1) -> int:
        """Adds to a counter that starts at 0, atomically, and returns the new total."""
        if not hasattr(amount, "__index__") or not -(2**63) <= amount < 2**63:
            raise ValueError(f"the amount must be a 64-bit integer, not {amount!r}")
        return int(self._connection.line().ask("add", _checked(key), int(amount)))

    def barrier(self, name: str = "", timeout: float | None = None) -> None:
        """Waits until every rank has called it with this name, which can then be used again."""
        self._wait(f"barrier({name!r})", timeout, "barrier", name, None, [])

    def _meet(
        self, call: str, value: Any = None, name: str = "", among: Sequence[int] = ()
    ) -> dict[int, Any]:
        """A barrier on behalf of `call` that returns, by rank, the values other than None."""
        return dict(self._wait(call, None, "barrier", f"\0{name or call}", value, list(among)))

    def _wait(self, call: str, timeout: float | None, operation: str, name: str, *more: Any) -> Any:
        line = self._connection.line()
        wait = Wait(line, call, self.timeout if timeout is None else check_timeout(timeout))
        id = line.send(operation, _checked(name), *more)
        try:
            while not (reply := line.receive(id, wait.until_check())):
                missing = line.ask("missing", operation, name)
                if reply := line.receive(id, 0):
                    break
                absent = f", and {name_ranks(missing)} never joined" if missing else ""
                wait.check(missing, f"no rank has set it{absent}" if operation == "get" else "")
        except BaseException:
            line.forget(id)
            line.forget(line.send("cancel", id, name))
            raise
        finally:
            wait.done()
        status, value = reply
        if status == protocol.LOST:
            raise wait.lost([RankExit(*fields) for fields in value])
        return value


def _connect(place: ParallelEnv) -> Connection:
    if address := os.environ.get(protocol.ADDRESS_VARIABLE):
        number = (
            place.rank
            if place.server_index is None
            else RankId("server", place.server_index).number
        )
        return Connection(address, place.job_id, number)
    from oarlock.rendezvous.standalone import local

    return local.join_own_job(place)


def _checked(key: str) -> str:
    if not isinstance(key, str):
        raise TypeError(f"a key is text, not {type(key).__name__}")
    if len(key) > protocol.MAX_KEY:
        raise ValueError(f"a key has at most {protocol.MAX_KEY} characters, not {len(key):,}")
    return key
