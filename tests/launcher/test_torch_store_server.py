"""The server of PyTorch's store, in this process, with clients that send raw bytes.

test_torch_store.py has PyTorch's own client, and whole jobs.
"""

import contextlib
import random
import select
import socket
import struct

import pytest
from harness import PATIENCE

from oarlock.launcher.agent.torch_store import wire
from oarlock.launcher.agent.torch_store.server import Server
from oarlock.launcher.agent.torch_store.stores import Stores
from oarlock.launcher.agent.torch_store.wire import Operation
from oarlock.launcher.failure import held_ports
from oarlock.launcher.failure.outcome import Failure

MOST_CLIENTS = 8


def request(operation, *fields):
    """Encode a request. A number stands for itself, as the length of a list does."""
    encoded = bytes([operation])
    for field in fields:
        if isinstance(field, int):
            encoded += struct.pack("=q", field)
        else:
            encoded += struct.pack("=Q", len(field)) + field
    return encoded


class Rig:
    """A Rig runs the server whenever one of its clients has to wait."""

    def __init__(self, port):
        self.port = port
        self.troubles = []
        self.sockets = []
        self.stores = Stores(lambda: None, self.troubles.append)
        self.server = Server(MOST_CLIENTS, self.stores)
        self.server.listen(["127.0.0.1"], port)

    def connect(self, greeting=wire.GREETING):
        client = socket.create_connection(("127.0.0.1", self.port))
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sockets.append(client)
        self.send(client, greeting)
        return client

    def settle(self):
        while select.select([self.server], [], [], 0)[0]:
            self.server.serve()

    def send(self, client, data):
        self.settle()
        for start in range(0, len(data), 1 << 14):
            client.sendall(data[start : start + (1 << 14)])
            self.settle()

    def receive(self, client, size):
        """Return so many bytes, or fewer if the server closes the connection."""
        received = bytearray()
        while len(received) < size:
            ready, _, _ = select.select([client, self.server], [], [], PATIENCE)
            assert ready
            self.server.serve()
            if client in ready:
                data = b""
                with contextlib.suppress(ConnectionResetError):
                    data = client.recv(size - len(received))
                if not data:
                    break
                received += data
        return bytes(received)

    def has(self, client, key):
        self.send(client, request(Operation.CHECK, 1, key))
        return self.receive(client, 1) == wire.PRESENT

    def is_waiting(self, client):
        """A ping's answer would come behind the end of a wait."""
        self.send(client, bytes([Operation.PING]) + b"ping")
        return self.receive(client, 4) == b"ping"

    def join(self, key):
        """Connect as init_process_group does, and begin to wait for one of the bootstrap's keys."""
        client = self.connect()
        self.send(client, request(Operation.ADD, b"init/", 1))
        self.receive(client, 8)
        self.send(client, request(Operation.WAIT, 1, key))
        return client

    def form_group(self, *early):
        """Form a default group of two ranks, and return their clients."""
        self.stores.expect_master(2, is_for_group=True, keep_keys=False)
        clients = [self.join(b"/oarlock/clients"), *(early or [self.join(b"/oarlock/group")])]
        assert [self.receive(client, 1) for client in clients] == [wire.WAIT_IS_OVER] * 2
        return clients


@pytest.fixture
def rig(sandbox):
    rig = Rig(sandbox.port())
    yield rig
    rig.server.close()
    for client in rig.sockets:
        client.close()


def test_a_request_may_arrive_one_byte_at_a_time(rig):
    client = rig.connect(greeting=b"")
    data = wire.GREETING + request(Operation.MULTI_SET, 2, b"a", b"", b"b", b"xy")
    for byte in data + request(Operation.MULTI_GET, 2, b"b", b"a"):
        rig.send(client, bytes([byte]))
    assert rig.receive(client, 18) == struct.pack("=Q2sQ", 2, b"xy", 0)


def test_a_client_that_does_not_read_holds_up_nobody(rig):
    slow, other = rig.connect(), rig.connect()
    value = random.Random(0).randbytes(1 << 20)
    rig.send(slow, request(Operation.SET, b"big", value))
    rig.send(slow, request(Operation.GET, b"big") * 16)
    assert rig.has(other, b"big")
    for _ in range(16):
        assert rig.receive(slow, 8 + len(value))[8:] == value


@pytest.mark.parametrize(
    ("data", "trouble"),
    [
        (b"\xc8", "operation 200"),
        (request(Operation.GET, wire.MOST_BYTES + 1), "the limit is 1,073,741,824"),
        (request(Operation.WAIT, -1), "the limit is 131,072"),
        (request(Operation.SET, b"/k", b"x") + request(Operation.ADD, b"/k", 1), "added to 'k'"),
    ],
    ids=["operation", "bytes", "keys", "counter"],
)
def test_a_bad_request_ends_only_its_own_connection(rig, data, trouble):
    good, bad = rig.connect(), rig.connect()
    rig.send(good, request(Operation.SET, b"kept", b""))
    rig.send(bad, data)
    assert rig.receive(bad, 1) == b""
    assert trouble in rig.troubles[0]
    assert rig.has(good, b"kept")


def test_another_protocol_is_dropped_without_a_word(rig):
    assert rig.receive(rig.connect(b"GET / HTTP/1.1\r\n\r\n"), 1) == b""
    assert rig.troubles == []


def test_damaged_requests_never_break_the_server(rig):
    chance = random.Random(1)
    keys = b"a", b"7", b"init/", b"/oarlock/clients", b"/oarlock/group", b""
    good = rig.connect()
    rig.send(good, request(Operation.SET, b"what was there before", b""))
    for _ in range(400):
        data = bytearray()
        for _ in range(6):
            key, value = chance.choices(keys, k=2)
            fields = chance.choice([(), (key,), (key, value), (1, key), (key, 1), (1, key, value)])
            data += request(chance.randrange(1, 20), *fields)
        data[chance.randrange(len(data))] = chance.randrange(256)
        with rig.connect() as bad, contextlib.suppress(ConnectionError):
            rig.send(bad, data[: chance.randrange(len(data))])
        if chance.random() < 0.1:
            rig.stores.expect_master(2, is_for_group=True, keep_keys=True)
    assert len(rig.troubles) > 100
    assert rig.has(good, b"what was there before")
    assert rig.stores.awaited_keys() == set()


def test_silent_peers_make_way_for_clients_up_to_the_limit(rig):
    for _ in range(MOST_CLIENTS):
        rig.connect(greeting=b"")
    clients = [rig.connect() for _ in range(MOST_CLIENTS)]
    assert rig.receive(rig.connect(greeting=b""), 1) == b""
    assert rig.troubles == [f"refused a client, as it has {MOST_CLIENTS}"]
    assert all(map(rig.is_waiting, clients))


def test_a_wait_ends_when_its_last_key_is_set(rig):
    waiter, setter = rig.connect(), rig.connect()
    rig.send(waiter, request(Operation.WAIT, 3, b"a", b"b", b"a"))
    rig.send(setter, request(Operation.SET, b"a", b""))
    assert rig.is_waiting(waiter)
    rig.send(setter, request(Operation.ADD, b"b", 1))
    assert rig.receive(waiter, 1) == wire.WAIT_IS_OVER


def test_a_rank_that_is_early_for_the_next_group_gets_none_of_the_old_keys(rig):
    old_master, old_member = rig.form_group()
    rig.send(old_master, request(Operation.SET, b"address", b""))
    early = rig.join(b"/oarlock/group")
    assert rig.is_waiting(early)
    master, _ = rig.form_group(early)
    assert not rig.has(master, b"address")
    assert not rig.has(early, b"address")
    assert rig.has(old_member, b"address")


@pytest.mark.parametrize(
    ("error", "hub_port", "expected"),
    [
        ("port: 29500, useIpv6: false, name: EADDRINUSE", 29500, ["holds port 29500"]),
        ("Failed to add port to server: '[::]:4000'", 29500, ["reserves MASTER_PORT"]),
        ("[Errno 98] Address already in use", 0, ["reserves MASTER_PORT"]),
        ("[Errno 98] Address already in use", 29500, ["holds port 29500", "reserves MASTER_PORT"]),
        ("bind on address ('0.0.0.0', 8080): address already in use", 29500, []),
        ("KeyError: 29500", 29500, []),
    ],
)
def test_the_report_names_only_a_port_that_may_be_the_cause(error, hub_port, expected):
    failure = Failure("exception", "", 1, rank=0, detail=error)
    held_ports.explain(failure, 4000, hub_port)
    hints = ["holds port 29500", "reserves MASTER_PORT"]
    assert [hint for hint in hints if hint in failure.detail] == expected
