"""Split an MLP's two layers over two ranks, and show the program before and after.

oarlock launch -n 2 examples/tensor_parallel.py
"""

import numpy as np

import oarlock
from oarlock import train
from oarlock.train import nn, static

main, startup = static.Program(), static.Program()
with static.program_guard(main, startup):
    x = static.data("x", [-1, 8])
    up, down = nn.Linear(8, 32), nn.Linear(32, 4, bias_attr=False)
    mesh = static.ProcessMesh([0, 1], dim_names=["model"])
    static.shard_tensor(up.weight, mesh, [None, "model"])  # the rest follows from this
    loss = down(up(x).relu()).square().sum()
    train.optimizer.SGD(0.01).minimize(loss)
sharded, sharded_startup = static.parallelize(main, startup)


def losses(program: static.Program, startup: static.Program) -> list[float]:
    executor, feed = static.Executor(), {"x": np.eye(8, dtype="float32")}
    train.seed(0)
    with static.scope_guard(static.Scope()):
        executor.run(startup)
        return [round(executor.run(program, feed, [loss])[0].item(), 4) for _ in range(5)]


together, alone = losses(sharded, sharded_startup), losses(main, startup)
np.testing.assert_allclose(together, alone, atol=2e-4)
if oarlock.init().rank == 0:
    print(f"before:\n{main}\n\nafter, on rank 0:\n{sharded}\n")
    print(f"losses on two ranks: {together}\nlosses on one:       {alone}")
