"""A rank program: every sharding of every op, and of a model in training, equals one process."""

import itertools
import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parent.parent))
from op_cases import CASES, assert_close, build, draw, eager, run

import oarlock
from oarlock import train
from oarlock.train import nn, static

group = oarlock.init()
ranks = np.arange(group.size)[::-1]
mesh = static.ProcessMesh(ranks.reshape(2, 2) if group.size == 4 else ranks)
checked = 0


def specs(ndim):
    for spec in itertools.product([None, *mesh.dim_names], repeat=ndim):
        if all(spec.count(name) <= 1 for name in mesh.dim_names):
            yield spec


for title, (op, example) in CASES.items():
    arrays = draw(example)
    expected = eager(op, example, arrays)
    choices = list(itertools.product(*(specs(each.ndim) for each in arrays)))
    random = np.random.default_rng(0)
    for number in random.permutation(len(choices))[: int(sys.argv[1])]:
        outputs = list(specs(expected[0].ndim))
        last = outputs[random.integers(len(outputs))] if number % 3 == 0 else None

        def annotate(inputs, output, choice=choices[number], last=last):
            for each, spec in zip(inputs, choice, strict=True):
                static.shard_tensor(each, mesh, spec)
            if last is not None:
                static.shard_tensor(output, mesh, last)

        program, feed, fetches = build(op, example, arrays, annotate)
        part, _ = static.parallelize(program, static.Program())
        try:
            assert_close(run(part, feed, fetches), expected)
        except (AssertionError, ValueError) as error:
            raise AssertionError(f"{title}:\n{part}") from error
        checked += 1


def transformer_block(layout):
    ids, labels = static.data("ids", [-1, 5], "int64"), static.data("labels", [-1, 5], "int64")
    table, norm = nn.Embedding(11, 6, 0), nn.LayerNorm(6)
    query, up, down, head = nn.Linear(6, 6), nn.Linear(6, 7), nn.Linear(7, 6), nn.Linear(6, 11)
    x = table(ids)
    heads = query(norm(x)).reshape([0, 0, 2, 3]).transpose([0, 2, 1, 3])
    mixed = nn.functional.softmax(train.matmul(heads, heads, transpose_y=True)) @ heads
    x = x + mixed.transpose([0, 2, 1, 3]).reshape([0, 0, 6])
    x = x + down(nn.Dropout(0.2)(nn.functional.gelu(up(x))))
    loss = nn.functional.cross_entropy(head(x), labels) + (x * x[:1]).mean() / 10
    data, model = mesh.dim_names[0], mesh.dim_names[-1]
    for name in layout.split():
        variable, spec = {
            "data": (ids, [data, None]),
            "column": (up.weight, [None, model]),
            "row": (down.weight, [model, None]),
            "table": (table.weight, [model, None]),
        }[name]
        static.shard_tensor(variable, mesh, spec)
    _, pairs = train.optimizer.Momentum(0.1).minimize(loss)
    return [loss, x, *(each for pair in pairs for each in pair)]


def trained(main, startup, fetches, saves=False):
    train.seed(1)
    with static.scope_guard(static.Scope()):
        static.Executor().run(startup)
        for rows in 7, 1, 4:
            ids = np.random.default_rng(rows).integers(11, size=(2, rows, 5))
            results = static.Executor().run(main, {"ids": ids[0], "labels": ids[1]}, fetches)
            if saves:
                static.save(main, "state")
                static.global_scope().clear()
                static.load(main, "state")
                group.barrier()
    return results


for layout in "data", "column", "row", "column row", "data column row", "data table":
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup):
        fetches = transformer_block(layout)
    parts = static.parallelize(main, startup)
    assert_close(trained(*parts, fetches, saves=True), trained(main, startup, fetches), 2e-5)
print(f"{checked} shardings equal the serial program")
