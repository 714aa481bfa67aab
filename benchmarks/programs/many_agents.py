"""many_agents.py hub|bare COUNT: one process plays all clients, and another is their server.

An agent here speaks the hub's protocol for a host of 8 ranks, of which one enters the barrier. It
starts no rank, so it does not unpack the roster.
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
from oarlock.rendezvous.hub.roster import HostInfo, JobSettings
from oarlock.rendezvous.keys import keys_from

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
    seat = HostInfo(f"node{node}", node, ranks, [], (1, 2, 3), False, "10.0.0.1")
    return protocol.encode_fields(
        "join", "job", JobSettings(count, count, {"--nnodes": count}), seat
    )


def pass_barrier(clients):
    firsts = list(range(0, 8 * count, 8))
    for rank, client in zip(firsts, clients, strict=True):
        word, *_, roster = protocol.decode_fields(client.recv())
        assert word == "round"
        client.send(protocol.encode_fields("request", b"r", 1, "join", ["job", rank, rank]))
        client.send(protocol.encode_fields("request", b"r", 2, "barrier", ["b", None, firsts]))
    for client in clients:
        assert [protocol.decode_fields(client.recv())[2:4] for _ in range(2)] == [
            [1, "ok"],
            [2, "ok"],
        ]
    return len(roster)


hub = ["-m", "oarlock", "rendezvous", "--listen=127.0.0.1:0"]
command = [sys.executable, *(hub if kind == "hub" else [__file__, "echo", str(count)])]
with subprocess.Popen(command, stderr=-1, env=os.environ | {"OARLOCK_TOKEN": TOKEN}) as process:
    address, server = process.stderr.readline().split()[-1].decode(), psutil.Process(process.pid)
    context = zmq.Context()
    context.max_sockets = count + 10
    greetings = [introduction(node) if kind == "hub" else b"hello" for node in range(count)]
    idle, began, clients = sum(server.cpu_times()[:2]), time.perf_counter(), []
    for greeting in greetings:
        clients.append(connect(context, address))
        clients[-1].send(greeting)
    roster = pass_barrier(clients) if kind == "hub" else len([each.recv() for each in clients])
    result = {
        "ms": (time.perf_counter() - began) * 1000,
        "cpu_ms": (sum(server.cpu_times()[:2]) - idle) * 1000,
        "mb": server.memory_info().rss / 1e6,
        "roster": roster,
    }
    process.terminate()
Path("result").write_text(json.dumps(result))
context.destroy(linger=0)
