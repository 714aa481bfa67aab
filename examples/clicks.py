"""Predict clicks with sparse embeddings on parameter servers. The data is generated.

    oarlock launch --server-num 2 --trainer-num 2 examples/clicks.py --mode async
    python examples/clicks.py    # one process, on the same global batches

A sample has six ids, such as a user's and an advert's, which are hashes over all of int64. Each id
has a hidden appeal, and a few ids are far more common than the rest.
"""

import argparse

import numpy as np

from oarlock import fleet, train
from oarlock.train import nn, static

SLOTS, IDS_PER_SLOT, WIDTH, BATCH = 6, 2000, 8, 512


def make_data(samples: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    hashes = random.integers(-(2**63), 2**63, (SLOTS, IDS_PER_SLOT))
    appeal = random.normal(0, 0.7, (SLOTS, IDS_PER_SLOT))
    chosen = np.arange(SLOTS), (IDS_PER_SLOT * random.random((samples, SLOTS)) ** 3).astype(int)
    clicks = random.logistic(size=samples) < appeal[chosen].sum(axis=1) - 1
    return hashes[chosen], clicks[:, None].astype("float32")


def auc(scores: np.ndarray, clicks: np.ndarray) -> float:
    """The chance that a click scores above a sample without one."""
    ordered = clicks.ravel()[scores.ravel().argsort()].astype(bool)
    return float(np.cumsum(~ordered)[ordered].mean() / (~ordered).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mode", choices=["sync", "async", "geo"], default="sync")
    parser.add_argument("--steps", type=int, default=600)
    options = parser.parse_args()

    fleet.init()
    train.enable_static()
    train.seed(0)
    ids, clicked = static.data("ids", [-1, SLOTS], "int64"), static.data("clicked", [-1, 1])
    start = train.ParamAttr("features", nn.initializer.Normal(0, 0.01))
    rows = static.sparse_embedding(ids, [SLOTS * IDS_PER_SLOT, WIDTH], param_attr=start)
    score = static.fc(static.fc(rows, 32, activation="relu"), 1)
    loss = nn.functional.binary_cross_entropy_with_logits(score, clicked)
    predict = static.default_main_program().clone(for_test=True)

    strategy = fleet.DistributedStrategy()
    strategy.a_sync = options.mode != "sync"
    if options.mode == "geo":
        strategy.a_sync_configs = {"k_steps": 8}
    fleet.distributed_optimizer(train.optimizer.Adam(0.003), strategy).minimize(loss)

    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
        return

    executor = static.Executor()
    executor.run(static.default_startup_program())
    fleet.init_worker()
    samples = options.steps * BATCH
    features, clicks = make_data(samples + 50_000)
    for first in range(0, samples, BATCH):
        own = slice(first + fleet.worker_index(), first + BATCH, fleet.worker_num())
        executor.run(feed={"ids": features[own], "clicked": clicks[own]})
    fleet.barrier_worker()
    if fleet.is_first_worker():
        held_out = {"ids": features[samples:], "clicked": clicks[samples:]}
        (scores,) = executor.run(predict, held_out, [score])
        print(f"AUC on held-out generated data: {auc(scores, clicks[samples:]):.4f}")
    fleet.stop_worker()


if __name__ == "__main__":
    main()
