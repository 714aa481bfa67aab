"""Predict clicks with sparse embeddings on parameter servers. The data is generated.

    oarlock launch --server-num 2 --trainer-num 2 examples/clicks.py --mode async
    python examples/clicks.py    # one process, which trains on the same global batches

A sample has six ids, such as that of a user and that of an advert. The ids are hashes, so they can
be any int64. Each id has a hidden effect on the chance of a click, which the model must learn. A
few ids are far more common than the rest.
"""

import argparse

import numpy as np

from oarlock import fleet, train
from oarlock.train import nn, static

SLOTS = 6  # the number of ids in a sample
IDS_PER_SLOT = 2000
EMBEDDING_WIDTH = 8
BATCH_SIZE = 512  # for all trainers together
TEST_SAMPLES = 50_000


def make_data(samples: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids of each sample, and a column that is 1 for the samples that were clicked."""
    random = np.random.default_rng(0)
    all_ids = random.integers(-(2**63), 2**63, (SLOTS, IDS_PER_SLOT))
    effects = random.normal(0, 0.7, (SLOTS, IDS_PER_SLOT))
    # Cubing a uniform number makes the first ids of each slot the most common ones.
    positions = (IDS_PER_SLOT * random.random((samples, SLOTS)) ** 3).astype(int)
    slots = np.arange(SLOTS)
    log_odds = effects[slots, positions].sum(axis=1) - 1
    clicks = random.logistic(size=samples) < log_odds
    return all_ids[slots, positions], clicks[:, None].astype("float32")


def auc(scores: np.ndarray, clicks: np.ndarray) -> float:
    """Return the chance that a clicked sample scores higher than a sample without a click."""
    by_score = scores.ravel().argsort()
    clicked = clicks.ravel()[by_score].astype(bool)
    unclicked_below = np.cumsum(~clicked)
    return float(unclicked_below[clicked].mean() / (~clicked).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mode", choices=["sync", "async", "geo"], default="sync")
    parser.add_argument("--steps", type=int, default=600)
    options = parser.parse_args()

    # Servers and trainers all build the same program.
    fleet.init()
    train.enable_static()
    train.seed(0)
    ids = static.data("ids", [-1, SLOTS], "int64")
    clicked = static.data("clicked", [-1, 1])
    table = train.ParamAttr("features", nn.initializer.Normal(0, 0.01))
    rows = static.sparse_embedding(ids, [SLOTS * IDS_PER_SLOT, EMBEDDING_WIDTH], param_attr=table)
    hidden = static.fc(rows, 32, activation="relu")
    score = static.fc(hidden, 1)
    loss = nn.functional.binary_cross_entropy_with_logits(score, clicked)
    test_program = static.default_main_program().clone(for_test=True)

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
    train_samples = options.steps * BATCH_SIZE
    features, clicks = make_data(train_samples + TEST_SAMPLES)
    for start in range(0, train_samples, BATCH_SIZE):
        # With N trainers, each takes every Nth sample of the batch.
        share = slice(start + fleet.worker_index(), start + BATCH_SIZE, fleet.worker_num())
        executor.run(feed={"ids": features[share], "clicked": clicks[share]})

    fleet.barrier_worker()  # Afterwards, every trainer has the final parameters.
    if fleet.is_first_worker():
        test_clicks = clicks[train_samples:]
        feed = {"ids": features[train_samples:], "clicked": test_clicks}
        (scores,) = executor.run(test_program, feed, fetch_list=[score])
        print(f"AUC on held-out generated data: {auc(scores, test_clicks):.4f}")
    fleet.stop_worker()


if __name__ == "__main__":
    main()
