"""Train a click model for one pass over a folder of files, on Paddle or under oarlock.compat.

    click_training.py FOLDER DATASET THREADS [MODE]

The model has the sizes of PaddleRec's `dnn`. DATASET is "queue" or "memory", and only the former
includes reading in its time. MODE is "sync", "async" or "geo", for a job with parameter servers.
The last file is kept out of training, and gives the AUC.
"""

import json
import math
import os
import shlex
import sys
import time
from pathlib import Path
from typing import Any

# Paddle's datasets need its older kind of program.
os.environ["FLAGS_enable_pir_api"] = "0"  # noqa: SIM112

import numpy as np
import paddle
from click_data import DENSE, IDS, SPARSE
from paddle import nn, static
from paddle.distributed import fleet

WIDTH = 10
BATCH = 1000


def build() -> tuple[list[Any], Any, list[Any]]:
    """Return the model's inputs, its loss, and the counts of its AUC."""
    label = static.data("click", [None, 1], "int64")
    dense = static.data("dense", [None, DENSE], "float32")
    columns = [static.data(str(column), [None, 1], "int64") for column in range(SPARSE)]
    small = paddle.ParamAttr(initializer=nn.initializer.Uniform(-0.05, 0.05))
    embedding = nn.Embedding(IDS, WIDTH, sparse=True, weight_attr=small)
    rows = [paddle.reshape(embedding(ids), [-1, WIDTH]) for ids in columns]
    x = paddle.concat([*rows, dense], axis=1)
    for size in 400, 400, 400:
        scaled = paddle.ParamAttr(initializer=nn.initializer.Normal(std=1 / math.sqrt(x.shape[1])))
        x = nn.functional.relu(nn.Linear(x.shape[1], size, scaled)(x))
    logits = nn.Linear(x.shape[1], 2)(x)
    _, _, counts = static.auc(nn.functional.softmax(logits), label, slide_steps=20)
    return [label, dense, *columns], nn.functional.cross_entropy(logits, label), counts


def make_dataset(kind: str, inputs: list[Any], files: list[str], threads: int) -> Any:
    dataset = paddle.distributed.QueueDataset()
    if kind == "memory":
        dataset = paddle.distributed.InMemoryDataset()
    command = shlex.join([sys.executable, str(Path(__file__).with_name("click_data.py"))])
    dataset.init(use_var=inputs, pipe_command=command, batch_size=BATCH, thread_num=threads)
    dataset.set_filelist(files)
    if kind == "memory":
        dataset.load_into_memory()
    return dataset


def distribute(optimizer: Any, mode: str) -> Any:
    fleet.init()
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = mode != "sync"
    if mode == "geo":
        strategy.a_sync_configs = {"k_steps": 10}
    return fleet.distributed_optimizer(optimizer, strategy)


def main(folder: str, kind: str, threads: str, mode: str = "") -> None:
    *files, held_out = sorted(map(str, Path(folder).iterdir()))
    samples = sum(Path(path).read_bytes().count(b"\n") for path in files)
    paddle.enable_static()
    paddle.seed(1)
    inputs, loss, counts = build()
    for_test = static.default_main_program().clone(for_test=True)
    optimizer = paddle.optimizer.Adam(0.001, lazy_mode=True)
    if mode:
        optimizer = distribute(optimizer, mode)
    optimizer.minimize(loss)
    if mode and fleet.is_server():
        fleet.init_server()
        fleet.run_server()
        return

    executor = static.Executor(paddle.CPUPlace())
    executor.run(static.default_startup_program())
    if mode:
        fleet.init_worker()
        files = fleet.util.get_file_shard(files)
    began = time.perf_counter()
    dataset = make_dataset(kind, inputs, files, int(threads))
    loading_seconds = time.perf_counter() - began
    if mode:
        fleet.barrier_worker()
    began = time.perf_counter()
    executor.train_from_dataset(static.default_main_program(), dataset)
    if mode:
        fleet.barrier_worker()
    seconds = time.perf_counter() - began
    if mode and not fleet.is_first_worker():
        return

    for each in counts:
        tensor = static.global_scope().var(each.name).get_tensor()
        tensor.set(np.zeros(tensor._get_dims(), "int64"), paddle.CPUPlace())
    executor.infer_from_dataset(for_test, make_dataset("memory", inputs, [held_out], int(threads)))
    result = {"rate": samples / seconds, "loading": samples / loading_seconds, "auc": area(counts)}
    Path("result").write_text(json.dumps(result))


def area(counts: list[Any]) -> float:
    """Return the AUC of the samples that the scope has counted."""
    scope = static.global_scope()
    positives, negatives = (np.array(scope.var(each.name).get_tensor())[0] for each in counts[2:])
    pairs_in_order = positives * (negatives.cumsum() - negatives / 2)
    return float(pairs_in_order.sum() / positives.sum() / negatives.sum())


main(*sys.argv[1:])
