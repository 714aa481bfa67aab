"""Trains on parameter servers, saves checkpoints, and resumes from them.

The loss is linear, so each step takes 1 from every dense weight and from every row that is used.
An update that is lost or applied twice shows, and so does a checkpoint that mixes two saves.
"""

import itertools
import os

import numpy as np
import steps

import oarlock
from oarlock import fleet, train
from oarlock.train import nn, static

FEED = {"ids": np.arange(16) * 2**33 + np.arange(16)}

fleet.init()
train.enable_static()
zeros = nn.initializer.Constant(0)
ids = static.data("ids", [-1], "int64")
rows = static.sparse_embedding(ids, [99, 4], param_attr=train.ParamAttr("rows", zeros))
dense = train.create_parameter([20_000], attr=train.ParamAttr("dense", zeros))
loss = rows.sum() + dense.sum()
weights = train.concat([rows.flatten(), dense])
reading = static.default_main_program().clone(for_test=True)
strategy = fleet.DistributedStrategy()
strategy.a_sync = steps.SETTINGS["is_async"]
fleet.distributed_optimizer(train.optimizer.SGD(1.0), strategy).minimize(loss)


def serve():
    fleet.init_server("checkpoint" if os.path.exists("checkpoint/tables.json") else None)
    fleet.run_server()


def count_steps(executor, group):
    """Return how many steps the servers' weights have made."""
    fleet.barrier_worker()
    (values,) = executor.run(reading, FEED, [weights])
    # The servers go on without a trainer that has left. This call does not, so it vouches for all.
    group.barrier()
    if steps.SETTINGS["is_async"]:  # The servers step once for each trainer.
        values = values / fleet.worker_num()
    steps.check(np.ptp(values) < 0.01, f"weights from {values.min()} to {values.max()}")
    return round(-values[0].item())


def run_steps():
    executor = static.Executor()
    executor.run(static.default_startup_program())
    fleet.init_worker()
    group = oarlock.init(steps.SETTINGS["backend"], steps.LONG)
    steps.begin()
    for step in itertools.count(count_steps(executor, group)):
        if steps.next_order_in(group).name == "enough":
            break
        executor.run(feed=FEED)
        steps.check(count_steps(executor, group) == step + 1, f"the weights after step {step}")
        if step % 2 and fleet.is_first_worker():
            fleet.save("checkpoint")
        fleet.barrier_worker()
        steps.finish(step)
    fleet.stop_worker()


if fleet.is_server():
    serve()
else:
    run_steps()
