"""Split the two layers of an MLP over two ranks, and print the program before and after.

    oarlock launch -n 2 examples/tensor_parallel.py

Both programs then train for a few steps, to show that they compute the same losses.
"""

import numpy as np

import oarlock
from oarlock import train
from oarlock.train import nn, static


def train_five_steps(program: static.Program, startup: static.Program) -> list[float]:
    """Train from freshly initialised weights, and return the loss of each step."""
    executor = static.Executor()
    feed = {"x": np.eye(8, dtype="float32")}
    train.seed(0)
    losses = []
    with static.scope_guard(static.Scope()):
        executor.run(startup)
        for _ in range(5):
            (value,) = executor.run(program, feed, fetch_list=[loss])
            losses.append(round(value.item(), 4))
    return losses


main = static.Program()
startup = static.Program()
with static.program_guard(main, startup):
    x = static.data("x", [-1, 8])
    up = nn.Linear(8, 32)
    down = nn.Linear(32, 4, bias_attr=False)
    mesh = static.ProcessMesh([0, 1], dim_names=["model"])
    # This splits the columns of the first weight. `parallelize` derives all other splits from it.
    static.shard_tensor(up.weight, mesh, [None, "model"])
    loss = down(up(x).relu()).square().sum()
    train.optimizer.SGD(0.01).minimize(loss)
sharded, sharded_startup = static.parallelize(main, startup)

sharded_losses = train_five_steps(sharded, sharded_startup)
serial_losses = train_five_steps(main, startup)
np.testing.assert_allclose(sharded_losses, serial_losses, atol=2e-4)
if oarlock.init().rank == 0:
    print(f"before:\n{main}\n\nafter, on rank 0:\n{sharded}\n")
    print(f"losses on two ranks: {sharded_losses}")
    print(f"losses on one:       {serial_losses}")
