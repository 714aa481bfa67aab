"""many_agents.py hub|bare COUNT: one process plays all the clients, and another is their server.

With `hub`, each client speaks the hub's protocol for a host of 8 ranks, of which one enters a
barrier. It starts no rank, so it does not unpack the list of hosts. With `bare`, each client has
one message echoed by a bare ZeroMQ server, which this same program plays as `echo`.
"""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import psutil
import zmq

from oarlock import linux
from oarlock.rendezvous import protocol
from oarlock.rendezvous.hub import messages
from oarlock.rendezvous.keys import keys_from
from oarlock.rendezvous.store import messages as store
from oarlock.rendezvous.store.ranges import to_ranges

TOKEN = "a token for the benchmark"
KEYS = keys_from(TOKEN.encode())
kind, count = sys.argv[1], int(sys.argv[2])
linux.allow_descriptors(3 * count + 256)

if kind == "echo":
    server = zmq.Context().socket(zmq.ROUTER)
    server.curve_server, server.curve_secretkey, server.backlog = True, KEYS.server_secret, 4096
    server.bind("tcp://127.0.0.1:*")
    print(server.last_endpoint.decode().removeprefix("tcp://"), file=sys.stderr, flush=True)
    while True:
        server.send_multipart(server.recv_multipart())


def connect(context, address):
    client = context.socket(zmq.DEALER)
    client.curve_serverkey = KEYS.server_public
    client.curve_publickey, client.curve_secretkey = KEYS.client_public, KEYS.client_secret
    if kind == "hub":
        client.heartbeat_ivl, client.heartbeat_timeout = 1000, 5000
    client.connect(f"tcp://{address}")
    return client


def introduction(node):
    address = f"10.{node // 250}.{node % 250}.1"
    ranks = [(address, random.randrange(32768, 61000)) for _ in range(8)]
    host = messages.HostInfo(f"node{node}", node, ranks, [], (1, 2, 3), False, "10.0.0.1")
    settings = messages.JobSettings(count, count, {"--nnodes": count})
    return protocol.encode(messages.JoinJob("job", settings, host))


def pass_barrier(clients):
    """Return the size of the list of hosts that each client was sent."""
    first_ranks = range(0, 8 * count, 8)
    barrier = store.Barrier(0, "b", None, to_ranges(first_ranks))
    for rank, client in zip(first_ranks, clients, strict=True):
        started = protocol.decode(client.recv(), messages.RoundStarted)
        for id, operation in enumerate([store.Join("job", rank, rank), barrier]):
            client.send(protocol.encode(messages.StoreRequest(b"r", id, operation)))
    for client in clients:
        for id in range(2):
            reply = protocol.decode(client.recv(), messages.StoreReply)
            assert reply.requests == [(b"r", id)]
            assert isinstance(reply.answer, store.Done)
    return len(started.hosts)


if kind == "hub":
    command = [sys.executable, "-m", "oarlock", "rendezvous", "--listen=127.0.0.1:0"]
    greetings = [introduction(node) for node in range(count)]
else:
    command = [sys.executable, __file__, "echo", str(count)]
    greetings = [b"hello"] * count
with subprocess.Popen(command, stderr=-1, env=os.environ | {"OARLOCK_TOKEN": TOKEN}) as process:
    address, server = process.stderr.readline().split()[-1].decode(), psutil.Process(process.pid)
    context = zmq.Context()
    context.max_sockets = count + 10
    idle, began, clients = sum(server.cpu_times()[:2]), time.perf_counter(), []
    for greeting in greetings:
        clients.append(connect(context, address))
        clients[-1].send(greeting)
    if kind == "hub":
        roster = pass_barrier(clients)
    else:
        roster = len([client.recv() for client in clients])
    result = {
        "ms": (time.perf_counter() - began) * 1000,
        "cpu_ms": (sum(server.cpu_times()[:2]) - idle) * 1000,
        "mb": server.memory_info().rss / 1e6,
        "roster": roster,
    }
    process.terminate()
Path("result").write_text(json.dumps(result))
context.destroy(linger=0)
