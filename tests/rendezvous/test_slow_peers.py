"""What the kernel says of real connections on loopback, and what is concluded on a made-up clock."""

import contextlib
import os
import select
import socket
from types import SimpleNamespace

import pytest
from harness import PATIENCE, wait_until
from test_hub_rules import Job

from oarlock.kernels.peers import streams
from oarlock.linux import tcp
from oarlock.rendezvous import liveness, protocol
from oarlock.rendezvous.hub.messages import FromHub, Refused, RoundStarted
from oarlock.rendezvous.hub.server import Hub
from oarlock.rendezvous.keys import keys_from
from oarlock.rendezvous.links import Link, Listener
from oarlock.rendezvous.sockets import in_pieces, send_frames


@pytest.fixture
def pair():
    """Return our end of a TCP connection, and the peer's."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        theirs = socket.create_connection(server.getsockname())
        ours, _ = server.accept()
    with ours, theirs:
        ours.setblocking(False)
        yield ours, theirs


def send_a_byte(ours, theirs):
    theirs.send(b".")
    assert select.select([ours], [], [], PATIENCE)[0]


def test_a_peer_lives_while_single_bytes_come_or_lie_unread(pair, monkeypatch):
    ours, _ = pair
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(liveness, "time", clock)
    connections = liveness.Connections(lambda: None)
    connections.add(ours.fileno())

    def is_alive_after(seconds, step=liveness.CHECK_INTERVAL):
        for _ in range(round(seconds / step)):
            clock.now += step
            connections.end_the_silent()
        return tcp.info_of(ours).state == tcp.ESTABLISHED

    for _ in range(3):
        send_a_byte(*pair)
        ours.recv(1)
        assert is_alive_after(6)
    send_a_byte(*pair)
    ours.recv(1)
    assert is_alive_after(2)
    assert is_alive_after(3600, step=3600)  # The whole job has been suspended.
    send_a_byte(*pair)
    assert is_alive_after(20)
    ours.recv(1)
    assert not is_alive_after(0.5)


@pytest.mark.parametrize(("counts_packets", "timeout"), [(True, 0), (False, 5000)])
def test_zeromq_times_the_heartbeats_if_the_kernel_cannot(monkeypatch, counts_packets, timeout):
    assert tcp.counts_packets()
    monkeypatch.setattr(tcp, "counts_packets", lambda: counts_packets)
    with contextlib.closing(Listener(1000, heartbeats=True)) as listener:
        assert listener.socket.heartbeat_timeout == timeout


def test_a_descriptor_that_zeromq_has_just_closed_is_left_alone(pair):
    reports = iter([lambda: None, lambda: connections.remove(pair[0].fileno())])
    connections = liveness.Connections(lambda: next(reports)())
    connections.add(pair[0].fileno())
    assert connections.infos() == []


@pytest.mark.heavy
def test_a_large_message_passes_the_hub_in_small_frames_up_to_a_limit(monkeypatch):
    keys = keys_from(b"token")
    hub = Hub("tcp://127.0.0.1:0", keys, lambda *_: None, print)
    link = Link(hub.address, keys, largest=100_000, heartbeats=True)
    join = Job(1, 1).introduction("a")._replace(job_id="x" * (protocol.MAX_MESSAGE + 1))

    def ask():
        send_frames(link.socket, in_pieces(protocol.encode(join)), copy=False)
        reply = None
        while not isinstance(reply, RoundStarted | Refused):
            hub.serve()
            if link.socket.poll(10):
                reply = protocol.decode(b"".join(link.socket.recv_multipart()), FromHub)
        return reply

    with contextlib.closing(hub), contextlib.closing(link):
        assert len(ask().job_id) == len(join.job_id)
        monkeypatch.setattr(protocol, "MAX_JOINED", 16 << 20)
        assert ask() == Refused("a message between launchers is limited to 16 MiB")


def test_the_table_shows_a_connection_whose_receiver_has_no_room(pair):
    ours, _ = pair
    inode = os.fstat(ours.fileno()).st_ino
    assert inode in tcp.inodes_of([os.getpid()])
    while select.select([], [ours], [], 0.1)[1]:
        ours.send(bytes(1 << 20))
    (found,) = [each for each in tcp.connections() if each.inode == inode]
    assert (found.address, found.info.state) == ("127.0.0.1", tcp.ESTABLISHED)
    assert found.info.has_unsent
    assert found.info.is_sending
    assert found.queued > 1


def test_an_exited_ranks_bytes_end_with_its_connection(pair, monkeypatch):
    ours, theirs = pair
    monkeypatch.setattr(streams, "_LONGEST_SILENCE", float("inf"))
    known = streams.Streams()
    known.add(1, "group", ours)
    assert known.ended_at(1, "group", exited_at=5) is None
    assert known.ended_at(1, "another group", exited_at=5) == 5
    theirs.shutdown(socket.SHUT_WR)
    wait_until(lambda: known.ended_at(1, "group", exited_at=5), "the connection has ended")
