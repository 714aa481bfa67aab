"""The keys of one TCPStore, and what each operation does to them. There are no sockets here."""

import re
from collections import deque
from collections.abc import Iterable
from typing import Protocol

from oarlock.launcher.agent.torch_store import wire
from oarlock.launcher.agent.torch_store.wire import Operation, Request
from oarlock.rendezvous.protocol import Refusal

# A counter is stored as text. Like C's strtoll, PyTorch ignores whatever follows the digits.
_COUNTER = re.compile(rb"\s*([-+]?\d{1,19})(?!\d)")


class Client(Protocol):
    def reply(self, *parts: bytes) -> None: ...


class Table:
    def __init__(self) -> None:
        self.awaited: dict[Client, set[bytes]] = {}  # Each client here waits for these keys.
        self._values: dict[bytes, bytes] = {}
        self._queues: dict[bytes, deque[bytes]] = {}  # None of them is empty.
        self._waiters: dict[bytes, dict[Client, None]] = {}  # The longest waiting comes first.

    def handle(self, client: Client, request: Request) -> None:
        """Carry out a request, and reply if it has a reply. Raises Refusal."""
        match request:
            case Operation.PING, [nonce]:
                client.reply(nonce)
            case Operation.SET, [key, value]:
                self._set(key, value)
            case Operation.MULTI_SET, [items]:
                for key, value in items:
                    self._set(key, value)
            case Operation.APPEND, [key, value]:
                self._set(key, self._values.get(key, b"") + value)
            case Operation.COMPARE_SET, [key, expected, desired]:
                if self._values.get(key, b"") == expected:
                    self._set(key, desired)
                client.reply(*wire.sized(self._values.get(key, expected)))
            case Operation.ADD, [key, amount]:
                client.reply(wire.integer(self._add(key, amount)))
                self.wake(key)
            case Operation.GET, [key]:
                client.reply(*self._get([key]))
            case Operation.MULTI_GET, [keys]:
                client.reply(*self._get(keys))
            case Operation.DELETE, [key]:
                client.reply(wire.integer(self._values.pop(key, None) is not None))
            case Operation.NUM_KEYS, []:
                client.reply(wire.integer(len(self._values)))
            case Operation.LIST_KEYS, []:
                listed = b"".join(part for key in self._values for part in wire.sized(key))
                client.reply(wire.integer(len(self._values)), listed)
            case Operation.CHECK, [keys] if self._missing(keys):
                client.reply(wire.ABSENT)
            case Operation.CHECK, [_]:
                client.reply(wire.PRESENT)
            case Operation.WAIT, [keys]:
                self.wait(client, self._missing(keys))
            case Operation.CANCEL_WAIT, []:
                self.forget(client)
                client.reply(wire.WAIT_IS_CANCELLED)
            case Operation.BARRIER, [key, size]:
                self.wait(client, {key})
                if self._add(key, 1) >= size:
                    self.wake(key)
            case Operation.QUEUE_PUSH, [key, value]:
                self._push(key, value)
            case Operation.QUEUE_POP, [key]:
                client.reply(wire.integer(len(self._queues.get(key, ()))), *self._pop(key))
            case Operation.QUEUE_LEN, [key]:
                client.reply(wire.integer(len(self._queues.get(key, ()))))

    def wait(self, client: Client, keys: set[bytes]) -> None:
        """Reply to the client once `wake` has been called for each of these keys."""
        self.forget(client)
        if not keys:
            client.reply(wire.WAIT_IS_OVER)
            return
        self.awaited[client] = keys
        for key in keys:
            self._waiters.setdefault(key, {})[client] = None

    def wake(self, key: bytes) -> None:
        for client in list(self._waiters.get(key, ())):
            self._stop_waiting(client, key)

    def forget(self, client: Client) -> None:
        """End a client's wait, if it has one, without a reply."""
        for key in self.awaited.pop(client, ()):
            self._remove_waiter(client, key)

    def delete_all(self, prefix: bytes) -> None:
        """Delete the keys that begin with this prefix."""
        for key in list(self._values):
            if key.startswith(prefix):
                del self._values[key]

    def _stop_waiting(self, client: Client, key: bytes) -> None:
        self._remove_waiter(client, key)
        self.awaited[client].remove(key)
        if not self.awaited[client]:
            del self.awaited[client]
            client.reply(wire.WAIT_IS_OVER)

    def _remove_waiter(self, client: Client, key: bytes) -> None:
        del self._waiters[key][client]
        if not self._waiters[key]:
            del self._waiters[key]

    def _missing(self, keys: Iterable[bytes]) -> set[bytes]:
        return {key for key in keys if key not in self._values and key not in self._queues}

    def _get(self, keys: Iterable[bytes]) -> list[bytes]:
        """A client waits for a key before it gets it. If it is deleted in between, it is empty."""
        return [part for key in keys for part in wire.sized(self._values.get(key, b""))]

    def _set(self, key: bytes, value: bytes) -> None:
        self._values[key] = value
        self.wake(key)

    def _add(self, key: bytes, amount: int) -> int:
        """Add as a signed integer of 64 bits does, which wraps around."""
        digits = _COUNTER.match(self._values.get(key, b"0"))
        if not digits:
            raise Refusal(f"it added to {describe_key(key)}, whose value is not a number")
        total = (int(digits[1]) + amount + (1 << 63)) % (1 << 64) - (1 << 63)
        self._values[key] = b"%d" % total
        return total

    def _push(self, key: bytes, value: bytes) -> None:
        self._queues.setdefault(key, deque()).append(value)
        if key in self._waiters:  # One item is enough for only one of them.
            self._stop_waiting(next(iter(self._waiters[key])), key)

    def _pop(self, key: bytes) -> list[bytes]:
        if key not in self._queues:
            return []
        value = self._queues[key].popleft()
        if not self._queues[key]:
            del self._queues[key]
        return wire.sized(value)


def describe_key(key: bytes) -> str:
    """Quote a key for a message, without the slash that the client has put in front of it."""
    return repr(key[:200].decode(errors="replace").removeprefix("/"))
