"""Train a click model with the sizes of PaddleRec's `dnn`, on Paddle or under oarlock.compat.

    click_training.py speed FOLDER THREADS
    click_training.py auc FOLDER [MODE]

`speed` times a pass over raw files through a pipe command, and then a pass from memory. `auc` makes
a pass over files in the slot format, except the last, which gives the AUC. MODE is "sync", "async"
or "geo", for a job with parameter servers.
"""

import json
import math
import os
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Paddle's datasets need its older kind of program.
os.environ["FLAGS_enable_pir_api"] = "0"  # noqa: SIM112

import numpy as np
import paddle
from click_data import DENSE, IDS, SPARSE
from paddle import nn, static
from paddle.distributed import InMemoryDataset, QueueDataset, fleet

WIDTH = 10
BATCH = 1000
RATE = 0.001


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


def make_dataset(kind: Any, inputs: list[Any], files: list[str], **settings: Any) -> Any:
    dataset = kind()
    dataset.init(use_var=inputs, batch_size=BATCH, **settings)
    dataset.set_filelist(files)
    return dataset


def speed(files: list[str], threads: str) -> dict[str, float]:
    """Return the samples a second of each way to train, and of reading alone."""
    inputs, loss, _ = build()
    paddle.optimizer.Adam(RATE, lazy_mode=True).minimize(loss)
    program = static.default_main_program()
    executor = static.Executor(paddle.CPUPlace())
    executor.run(static.default_startup_program())

    command = shlex.join([sys.executable, str(Path(__file__).with_name("click_data.py"))])
    settings = {"pipe_command": command, "thread_num": int(threads)}
    queue = make_dataset(QueueDataset, inputs, files, **settings)
    memory = make_dataset(InMemoryDataset, inputs, files, **settings)
    samples = sum(Path(path).read_bytes().count(b"\n") for path in files)

    def rate(work: Callable[..., None], *args: Any) -> float:
        began = time.perf_counter()
        work(*args)
        return samples / (time.perf_counter() - began)

    return {
        "queue": rate(executor.train_from_dataset, program, queue),
        "reading": rate(memory.load_into_memory),
        "memory": rate(executor.train_from_dataset, program, memory),
    }


def make_optimizer(mode: str) -> Any:
    if not mode:
        return paddle.optimizer.Adam(RATE, lazy_mode=True)
    fleet.init()
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = mode != "sync"
    rate = RATE
    if mode == "geo":
        strategy.a_sync_configs = {"k_steps": 10}
        rate *= fleet.worker_num()  # The servers divide each trainer's changes by this.
    return fleet.distributed_optimizer(paddle.optimizer.Adam(rate, lazy_mode=True), strategy)


def auc(files: list[str], mode: str = "") -> float:
    """Return the AUC on the last file. In a job, all but the first trainer exit instead."""
    *files, held_out = files
    inputs, loss, counts = build()
    for_test = static.default_main_program().clone(for_test=True)
    make_optimizer(mode).minimize(loss)
    if mode and fleet.is_server():
        fleet.init_server()
        fleet.run_server()
        sys.exit()

    executor = static.Executor(paddle.CPUPlace())
    executor.run(static.default_startup_program())
    if mode:
        fleet.init_worker()
        files = fleet.util.get_file_shard(files)
    executor.train_from_dataset(dataset=make_dataset(QueueDataset, inputs, files))
    if mode:
        fleet.barrier_worker()
        if not fleet.is_first_worker():
            sys.exit()

    tables = [static.global_scope().var(each.name).get_tensor() for each in counts[2:]]
    for table in tables:
        table.set(np.zeros(table._get_dims(), "int64"), paddle.CPUPlace())
    executor.infer_from_dataset(for_test, make_dataset(QueueDataset, inputs, [held_out]))
    positives, negatives = (np.array(table)[0] for table in tables)
    pairs_in_order = positives * (negatives.cumsum() - negatives / 2)
    return float(pairs_in_order.sum() / positives.sum() / negatives.sum())


def main(task: str, folder: str, *args: str) -> None:
    paddle.enable_static()
    paddle.seed(1)
    tasks: dict[str, Callable[..., Any]] = {"speed": speed, "auc": auc}
    result = tasks[task](sorted(map(str, Path(folder).iterdir())), *args)
    Path("result").write_text(json.dumps(result))


main(*sys.argv[1:])
