"""One trainer and one server, taking turns with the bare work. The model's own ops are left out."""

import json
import os
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import zmq

from oarlock import fleet, train
from oarlock.fleet.api import current
from oarlock.train import static
from oarlock.train.sparse.index import distinct

WIDTH, BATCH, FLOATS = 16, 10_000, 4 << 20


def kibibytes(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def start(loss, optimizer):
    fleet.distributed_optimizer(optimizer).minimize(loss)
    if fleet.is_server():
        Path("server").write_text(str(os.getpid()))
        fleet.init_server()
        fleet.run_server()
        sys.exit()
    static.Executor().run(static.default_startup_program())
    fleet.init_worker()
    return current().worker()


def take_turns(contestants, rounds, prepare=lambda: ()):
    times = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, work in contestants.items():
            for _ in range(5):
                inputs, began = prepare(), time.perf_counter()
                work(*inputs)
                times[name].append((time.perf_counter() - began) * 1000)
    return {name: median(values) for name, values in times.items()}


def echo_socket(encrypted):
    public, secret = zmq.curve_keypair()
    answer, tell = os.pipe()
    if not os.fork():
        server = zmq.Context().socket(zmq.ROUTER)
        if encrypted:
            server.curve_server, server.curve_secretkey = True, secret
        server.bind("tcp://127.0.0.1:*" if encrypted else "ipc://echo")
        os.write(tell, server.last_endpoint)
        while True:
            server.send_multipart(server.recv_multipart(copy=False), copy=False)
    client = zmq.Context.instance().socket(zmq.DEALER)
    if encrypted:
        client.curve_serverkey = public
        client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()
    client.connect(os.read(answer, 200).decode())
    return client


def dense(transport):
    if transport == "curve":
        os.environ["OARLOCK_LOCAL_SERVERS"] = ""  # as if the server were on another host
    echo = fleet.is_worker() and echo_socket(transport == "curve")
    worker = start(train.create_parameter([FLOATS], name="w").sum(), train.optimizer.SGD())
    gradient = np.ones(FLOATS, "float32")
    return take_turns(
        {
            "ours": lambda: worker.push(1, {"w": (None, gradient)}),
            "bare": lambda: (echo.send(gradient, copy=False), echo.recv(copy=False)),
        },
        rounds=8,
    )


def sparse(optimizer, rows):
    rows, random = int(rows), np.random.default_rng(0)
    found = static.sparse_embedding(static.data("x", [-1], "int64"), [rows, WIDTH], param_attr="w")
    worker = start(found.sum(), getattr(train.optimizer, optimizer)(0.01))
    server = Path("server").read_text()
    idle = kibibytes(server, "VmRSS")
    hashes = random.integers(-(2**63), 2**63, rows)
    gradients = np.ones((BATCH, WIDTH), "float32")
    for part in hashes.reshape(-1, BATCH):
        worker.push(1, {"w": (np.sort(part), gradients)})
    # NumPy is given the easy case: rows that are numbered from 0, and need no hash table.
    tables = [np.ones((rows, WIDTH), "float32") for _ in range(3 if optimizer == "Adam" else 1)]

    def ours(_, ids):
        ids = distinct(ids)
        worker.pull("w", ids)
        worker.push(1, {"w": (ids, gradients)})

    def bare(ids, _):
        ids, step = distinct(ids), gradients
        tables[0][ids]
        if optimizer == "Adam":
            m = tables[1][ids] = 0.9 * tables[1][ids] + 0.1 * gradients
            v = tables[2][ids] = 0.999 * tables[2][ids] + 0.001 * gradients * gradients
            step = m / (np.sqrt(v) + 1e-8)
        tables[0][ids] -= 0.01 * step

    def choose():
        chosen = random.choice(rows, BATCH, replace=False)
        return chosen, hashes[chosen]

    result = take_turns({"ours": ours, "bare": bare}, rounds=60, prepare=choose)
    peak, needed = kibibytes(server, "VmHWM"), sum(table.nbytes for table in tables) / 1024
    return result | {"memory": peak / needed, "growth": (peak - idle) / needed}


fleet.init()
train.enable_static()
result = {"dense": dense, "sparse": sparse}[sys.argv[1]](*sys.argv[2:])
Path("result").write_text(json.dumps(result))
