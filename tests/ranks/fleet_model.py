"""A small model with every kind of parameter, for the tests of fleet."""

import numpy as np

from oarlock import fleet, train
from oarlock.train import nn, static

IDS = np.array([-(2**63), -1, 0, 1, 2**63 - 1, *np.arange(40) * 2**33 + 7])
OPTIMIZERS = {
    "sgd": lambda: train.optimizer.SGD(0.05, weight_decay=0.01),
    "nesterov": lambda: train.optimizer.Momentum(0.02, use_nesterov=True),
    "adamw": lambda: train.optimizer.AdamW(0.01),
}


def batch(step, size=11):
    """Return the whole batch of a step, which is the same in every process."""
    random = np.random.default_rng(step)
    return {
        "a": random.choice(IDS, (size, 2)),
        "b": random.choice(IDS, (size, 1)),
        "c": random.integers(0, 9, size),
        "y": random.random((size, 1), "float32"),
    }


def share(feed):
    """Return this trainer's part of a batch."""
    return {name: x[fleet.worker_index() :: fleet.worker_num()] for name, x in feed.items()}


class Model:
    """Builds the default programs. They have two sparse tables, of which one is used twice, a
    frozen parameter, and dense parameters of which one is large enough to be split over servers.
    """

    def __init__(self, mode="sync", optimizer="adamw", seed=1, hidden=1500, **configs):
        train.enable_static()
        train.seed(seed + 100 * fleet.worker_index())  # Only trainer 0's seed may have an effect.
        table = train.ParamAttr("ids", nn.initializer.Normal(0, 0.5))
        a = static.sparse_embedding(static.data("a", [-1, 2], "int64"), [9, 4], param_attr=table)
        b = static.sparse_embedding(static.data("b", [-1, 1], "int64"), [9, 4], param_attr=table)
        c = nn.Embedding(9, 4, padding_idx=0, sparse=True)(static.data("c", [-1], "int64"))
        frozen = train.create_parameter([16], attr=train.ParamAttr("frozen", trainable=False))
        x = train.concat([a.flatten(1), b, c], 1) + frozen
        self.output = static.fc(static.fc(x, hidden, activation="tanh"), 1)
        self.loss = nn.functional.mse_loss(self.output, static.data("y", [-1, 1]))
        self.test = static.default_main_program().clone(for_test=True)
        strategy = fleet.DistributedStrategy()
        strategy.a_sync = mode != "sync"
        if mode == "geo":
            strategy.a_sync_configs = {"k_steps": 3}
        strategy.a_sync_configs = configs
        self.optimizer = fleet.distributed_optimizer(OPTIMIZERS[optimizer](), strategy)
        self.optimizer.minimize(self.loss)
        self.executor = static.Executor()

    def start(self, checkpoint=None):
        """Make a trainer ready to train. In a server, serve and then exit."""
        if fleet.is_server():
            fleet.init_server(checkpoint)
            fleet.run_server()
            print("served")
            raise SystemExit
        self.executor.run(static.default_startup_program())
        fleet.init_worker()
        if checkpoint and not fleet.server_num():
            fleet.load_model(checkpoint)
        return self

    def train(self, steps):
        for step in steps:
            self.executor.run(feed=share(batch(step)))

    def predict(self):
        feed = batch(1000, 64)
        feed["b"][:8, 0] = np.arange(8) + 12345  # These ids are never trained.
        return self.executor.run(self.test, feed, [self.output])[0]

    def store(self, name):
        """Save this trainer's predictions as NAME-INDEX.npy, for the test to compare."""
        np.save(f"{name}-{fleet.worker_index()}.npy", self.predict())
