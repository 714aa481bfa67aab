"""Time the exchange between one trainer and one parameter server, without the model's own ops.

Usage: push_pull.py dense unix|curve
       push_pull.py sparse SGD|Adam ROWS

oarlock takes turns with a baseline that does the least possible work. The result has the median
milliseconds of both, as `ours` and `bare`. For a sparse table, it also has the server's peak memory
as a multiple of the table's size, with the interpreter (`memory`) and without it (`growth`).
"""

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

DENSE_FLOATS = 4 << 20
ROW_WIDTH = 16
IDS_PER_STEP = 10_000


def kibibytes(pid, field):
    """Return one of the memory figures in the process's status file, such as VmRSS."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0])


def start(loss, optimizer):
    """On the trainer, connect and return its worker. On the server, serve and then exit."""
    fleet.distributed_optimizer(optimizer).minimize(loss)
    if fleet.is_server():
        Path("server-pid").write_text(str(os.getpid()))
        fleet.init_server()
        fleet.run_server()
        sys.exit()
    static.Executor().run(static.default_startup_program())
    fleet.init_worker()
    return current().worker()


def take_turns(functions, rounds, make_arguments=tuple):
    """Return each function's median milliseconds. A round calls each function five times.

    `make_arguments` returns the arguments for one call, and is not timed.
    """
    times = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            for _ in range(5):
                arguments = make_arguments()
                began = time.perf_counter()
                function(*arguments)
                times[name].append((time.perf_counter() - began) * 1000)
    return {name: median(values) for name, values in times.items()}


def start_echo_server(encrypted):
    """Fork a ZeroMQ server that sends every message back, and return a socket connected to it."""
    public_key, secret_key = zmq.curve_keypair()
    read_end, write_end = os.pipe()  # The server sends its address through this pipe.
    if os.fork() == 0:
        server = zmq.Context().socket(zmq.ROUTER)
        if encrypted:
            server.curve_server = True
            server.curve_secretkey = secret_key
            server.bind("tcp://127.0.0.1:*")
        else:
            server.bind("ipc://echo")
        os.write(write_end, server.last_endpoint)
        while True:
            server.send_multipart(server.recv_multipart(copy=False), copy=False)

    client = zmq.Context.instance().socket(zmq.DEALER)
    if encrypted:
        client.curve_serverkey = public_key
        client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()
    client.connect(os.read(read_end, 200).decode())
    return client


def dense(transport):
    """Compare a push, step and pull of a dense parameter with an echo of the same bytes."""
    encrypted = transport == "curve"
    if encrypted:
        # The trainer then connects as it would to a server on another host.
        os.environ["OARLOCK_LOCAL_SERVERS"] = ""
    if fleet.is_worker():
        echo = start_echo_server(encrypted)
    loss = train.create_parameter([DENSE_FLOATS], name="w").sum()
    worker = start(loss, train.optimizer.SGD())
    gradient = np.ones(DENSE_FLOATS, "float32")

    def ours():
        worker.push(1, {"w": (None, gradient)})

    def bare():
        echo.send(gradient, copy=False)
        echo.recv(copy=False)

    return take_turns({"ours": ours, "bare": bare}, rounds=8)


def sparse(optimizer_name, row_count):
    """Compare a pull and a push of sparse rows with the same update in NumPy."""
    random = np.random.default_rng(0)
    ids = static.data("x", [-1], "int64")
    loss = static.sparse_embedding(ids, [row_count, ROW_WIDTH], param_attr="w").sum()
    worker = start(loss, getattr(train.optimizer, optimizer_name)(0.01))
    server_pid = Path("server-pid").read_text()
    idle_memory = kibibytes(server_pid, "VmRSS")

    # The server stores a row only once it has been trained, so push every row once.
    all_ids = random.integers(-(2**63), 2**63, row_count)
    gradients = np.ones((IDS_PER_STEP, ROW_WIDTH), "float32")
    for batch in all_ids.reshape(-1, IDS_PER_STEP):
        worker.push(1, {"w": (np.sort(batch), gradients)})

    # NumPy gets the easy case: its rows are numbered from 0, so it needs no hash table.
    weights = np.ones((row_count, ROW_WIDTH), "float32")
    table_bytes = weights.nbytes
    if optimizer_name == "Adam":
        moment1 = np.ones_like(weights)
        moment2 = np.ones_like(weights)
        table_bytes += moment1.nbytes + moment2.nbytes

    def choose_rows():
        """Return some random rows, both as NumPy's row numbers and as the server's ids."""
        rows = random.choice(row_count, IDS_PER_STEP, replace=False)
        return rows, all_ids[rows]

    def ours(_rows, ids):
        ids = distinct(ids)
        worker.pull("w", ids)
        worker.push(1, {"w": (ids, gradients)})

    def bare(rows, _ids):
        rows = distinct(rows)
        weights[rows]  # This read corresponds to the pull.
        update = gradients
        if optimizer_name == "Adam":
            m = moment1[rows] = 0.9 * moment1[rows] + 0.1 * gradients
            v = moment2[rows] = 0.999 * moment2[rows] + 0.001 * gradients * gradients
            update = m / (np.sqrt(v) + 1e-8)
        weights[rows] -= 0.01 * update

    result = take_turns({"ours": ours, "bare": bare}, rounds=60, make_arguments=choose_rows)
    peak_memory = kibibytes(server_pid, "VmHWM")
    table_memory = table_bytes / 1024
    result["memory"] = peak_memory / table_memory
    result["growth"] = (peak_memory - idle_memory) / table_memory
    return result


fleet.init()
train.enable_static()
if sys.argv[1] == "dense":
    result = dense(transport=sys.argv[2])
else:
    result = sparse(optimizer_name=sys.argv[2], row_count=int(sys.argv[3]))
Path("result").write_text(json.dumps(result))
