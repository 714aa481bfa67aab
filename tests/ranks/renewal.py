"""Frees each kind of wait in PyTorch, and then makes its default group again, in one attempt.

Usage: renewal.py BACKEND ROUNDS
"""

import gc
import os
import socket
import sys
import threading
import time

import psutil
import pytest

import oarlock
from oarlock.recovery import frameworks

frameworks.track()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402

BACKEND, ROUNDS = sys.argv[1], int(sys.argv[2])
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)


def meet(name):
    """Wait for all ranks without a group, as a pool does between two calls."""
    open(f"{name}-{RANK}", "w").close()
    while not all(os.path.exists(f"{name}-{rank}") for rank in range(SIZE)):
        time.sleep(0.002)


def break_off(name, wait, absent=1, delay=0.2):
    """Have all ranks but one wait, until another thread drops the groups."""
    meet(f"{name}-before")
    if absent != RANK:
        timer = threading.Timer(delay, frameworks.drop, ["was interrupted"])
        timer.start()
        with pytest.raises((RuntimeError, oarlock.Error)):
            wait()
        timer.join()
    meet(f"{name}-freed")
    frameworks.drop("was interrupted")
    default = frameworks.destroy()
    assert not dist.is_initialized()
    frameworks.form(default)


def check_training():
    ddp = DistributedDataParallel(model)
    model.zero_grad()
    ddp(torch.full((1, 4), float(RANK))).sum().backward()
    assert model.weight.grad.eq((SIZE - 1) / 2).all()
    return ddp


def usage():
    gc.collect()
    process = psutil.Process()
    return process.num_fds(), process.num_threads(), process.memory_info().rss


with socket.create_server(("127.0.0.1", 0)) as server:
    ours = socket.create_connection(server.getsockname())
    theirs, _ = server.accept()

break_off("no-master", lambda: dist.init_process_group(BACKEND), absent=0)
break_off("no-client", lambda: dist.init_process_group(BACKEND))
dist.init_process_group(BACKEND)
break_off("subgroup", dist.new_group)
break_off("message", lambda: dist.recv(torch.zeros(1), 1))
subgroup = dist.new_group()
break_off("call", lambda: dist.all_reduce(torch.zeros(1), group=subgroup))
with pytest.raises(oarlock.Error, match="new_group"):
    dist.barrier(subgroup)
ddp = check_training()
break_off("backward", lambda: ddp(torch.ones(1, 4)).sum().backward())
with pytest.raises(oarlock.Error, match="make it again"):
    ddp(torch.ones(1, 4))

for turn in range(ROUNDS):
    ddp = check_training()
    break_off(f"turn-{turn}", dist.barrier, absent=turn % SIZE, delay=0.001)
    if turn == ROUNDS // 4:
        before = usage()
check_training()
after = usage()
assert after[0] <= before[0] + 8, (before, after)
assert after[1] <= before[1] + 8, (before, after)
assert after[2] < before[2] + (20 << 20), (before, after)

ours.sendall(b"!")
assert theirs.recv(1) == b"!"
assert ours.getblocking()
meet("end")
print("done", before, after)
