"""A Paddle script that makes the calls of PaddleRec's parameter-server trainer.

    click_script.py MODE DATASET    trains on the files in data/, and saves to model/
    click_script.py read            is its pipe command

A line of data is a label, a number and two ids. MODE is "sync", "async" or "geo", or "alone" for a
run without fleet, which Paddle itself can do too.
"""

import glob
import json
import os
import sys

os.environ["FLAGS_enable_pir_api"] = "0"  # noqa: SIM112

import numpy as np
import paddle
from paddle import nn, static
from paddle.distributed import fleet


class Reader(fleet.MultiSlotDataGenerator):
    def generate_sample(self, line):
        def samples():
            label, number, *ids = line.split()
            yield [("label", [int(label)]), ("x", [float(number)]), ("ids", list(map(int, ids)))]

        return samples


def declare_inputs():
    return [
        static.data("label", [None, 1], "int64"),
        static.data("x", [None, 1], "float32"),
        static.data("ids", [None, 2], "int64"),
    ]


def starting_at(*shape):
    values = np.random.default_rng(0).normal(0, 0.1, shape).astype("float32")
    return paddle.ParamAttr(initializer=nn.initializer.Assign(values))


def make_strategy(mode):
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = mode != "sync"
    if mode == "geo":
        strategy.is_with_coordinator = False
        strategy.a_sync_configs = {**strategy.a_sync_configs, "k_steps": 3}
    assert not strategy.fs_client_param["uri"]
    strategy.adam_d2sum = True
    strategy.sparse_table_configs = {}
    return strategy


def main(mode, dataset_class):
    paddle.enable_static()
    inputs = declare_inputs()
    names = [each.name for each in declare_inputs()]
    label, x, ids = inputs
    rows = nn.Embedding(20, 4, sparse=True, weight_attr=starting_at(20, 4))(ids)
    features = paddle.concat([paddle.reshape(rows, [-1, 8]), x], axis=1)
    logits = nn.Linear(9, 2, starting_at(9, 2))(features)
    probabilities = nn.functional.softmax(logits)
    auc, recent_auc, counts = static.auc(probabilities, label, num_thresholds=200, slide_steps=3)
    loss = nn.functional.cross_entropy(logits, label)
    optimizer = paddle.optimizer.SGD(1.0)
    files = sorted(glob.glob("data/*"))
    if mode != "alone":
        fleet.init()
        optimizer = fleet.distributed_optimizer(optimizer, make_strategy(mode))
        files = fleet.util.get_file_shard(files)
    for_test = static.default_main_program().clone(for_test=True)
    optimizer.minimize(loss)
    if mode != "alone" and fleet.is_server():
        fleet.init_server()
        fleet.run_server()
        return

    executor = static.Executor(paddle.CPUPlace())
    executor.run(static.default_startup_program())
    dataset = getattr(paddle.distributed, dataset_class)()
    dataset.init(use_var=inputs, pipe_command=f"python {__file__} read", batch_size=32)
    dataset.set_filelist(files)
    if mode != "alone":
        fleet.init_worker()
    if dataset_class == "InMemoryDataset":
        dataset.load_into_memory()
        dataset.global_shuffle(fleet)
        print("holds", dataset.get_memory_data_size(), "of", dataset.get_memory_data_size(fleet))

    tensors = [static.global_scope().var(each.name).get_tensor() for each in counts]
    for _ in range(2):
        for tensor in tensors:
            tensor.set(np.zeros(tensor._get_dims(), "int64"), paddle.CPUPlace())
        executor.train_from_dataset(
            static.default_main_program(),
            dataset,
            fetch_list=[loss, auc, recent_auc],
            fetch_info=["loss", "auc", "recent"],
            print_period=2,
        )
    tables = [np.array(tensor) for tensor in tensors]
    if mode == "alone":
        print("result", json.dumps([table.tolist() for table in tables]))
        return

    totals = [fleet.util.all_reduce(table).tolist() for table in tables[2:]]
    fleet.save_inference_model(executor, "model", names, [probabilities, auc])
    feed = {"label": [[0], [1]], "x": [[0.5], [-1]], "ids": [[0, 1], [2, 19]]}
    (trained,) = executor.run(for_test, feed, [probabilities])
    with static.scope_guard(static.Scope()):
        program, loaded_names, fetches = static.load_inference_model("model", executor)
        loaded, _ = executor.run(program, feed, fetches)
    assert loaded_names == names
    np.testing.assert_array_equal(loaded, trained)

    fleet.barrier_worker()
    executor.run(feed=feed)
    fleet.load_inference_model("model")
    np.testing.assert_array_equal(executor.run(for_test, feed, [probabilities])[0], trained)
    print("result", json.dumps(totals))
    fleet.stop_worker()


if sys.argv[1] == "read":
    Reader().run_from_stdin()
else:
    main(*sys.argv[1:])
