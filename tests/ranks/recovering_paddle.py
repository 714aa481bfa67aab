"""Trains with Paddle on Gloo inside `oarlock.recover`, while two ranks kill themselves.

Every rank checks its result against a run that it works out alone.
"""

import os
import signal

import numpy as np
import paddle
import paddle.distributed as dist

import oarlock

STEPS = 10
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def build():
    paddle.seed(0)
    model = paddle.nn.Linear(200, 100)
    return model, paddle.optimizer.Adam(0.01, parameters=model.parameters())


def loss_of(model, step, rank):
    x = np.random.default_rng([step, rank]).random((4, 200), np.float32)
    return model(paddle.to_tensor(x)).square().mean()


def train(state):
    print(f"pid {os.getpid()} goes on from step {state.step}")
    dist.init_parallel_env()
    while state.step < STEPS:
        loss_of(state.model, state.step, RANK).backward()
        if (RANK, state.step) in [(0, 3), (1, 6)] and not os.path.exists(f"fault-{RANK}"):
            open(f"fault-{RANK}", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        for each in state.model.parameters():
            dist.all_reduce(each.grad)
        state.optimizer.step()
        state.optimizer.clear_grad()
        state.step += 1


model, optimizer = build()
oarlock.recover(train, model=model, optimizer=optimizer, step=0)
alone, optimizer = build()
for step in range(STEPS):
    for rank in range(SIZE):
        loss_of(alone, step, rank).backward()
    optimizer.step()
    optimizer.clear_grad()
np.testing.assert_allclose(model.weight.numpy(), alone.weight.numpy(), atol=1e-4)
print("recovered with the right values")
