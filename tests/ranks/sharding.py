"""A rank program: sharded programs give the same results as the serial ones.

`sharding.py COUNT` tries up to COUNT shardings of each example in the op table, and then trains a
transformer block under several shardings.
"""

import functools
import itertools
import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parent.parent))
from op_cases import CASES, assert_close, build, draw, eager, run

import oarlock
from oarlock import train
from oarlock.train import nn, static

SHARDINGS_PER_CASE = int(sys.argv[1])

group = oarlock.init()
# The ranks are reversed, so that a rank's number differs from its position in the mesh.
ranks = np.arange(group.size)[::-1]
if group.size == 4:
    ranks = ranks.reshape(2, 2)
mesh = static.ProcessMesh(ranks)


def shard_specs(ndim):
    """Return every valid `shard_spec` for a value with this many axes."""
    specs = []
    for spec in itertools.product([None, *mesh.dim_names], repeat=ndim):
        if all(spec.count(name) <= 1 for name in mesh.dim_names):
            specs.append(spec)
    return specs


def annotate(input_specs, output_spec, inputs, output):
    for each, spec in zip(inputs, input_specs, strict=True):
        static.shard_tensor(each, mesh, spec)
    if output_spec is not None:
        static.shard_tensor(output, mesh, output_spec)


def check_case(title, op, example):
    """Compare some shardings of one example with eager mode, and return how many were tried."""
    arrays = draw(example)
    expected = eager(op, example, arrays)
    input_choices = list(itertools.product(*[shard_specs(each.ndim) for each in arrays]))
    output_choices = shard_specs(expected[0].ndim)
    random = np.random.default_rng(0)
    numbers = random.permutation(len(input_choices))[:SHARDINGS_PER_CASE]
    for number in numbers:
        output_spec = None
        if number % 3 == 0:  # A third of the trials annotate the output too.
            output_spec = output_choices[random.integers(len(output_choices))]
        annotation = functools.partial(annotate, input_choices[number], output_spec)
        program, feed, fetches = build(op, example, arrays, annotation)
        own_program, _ = static.parallelize(program, static.Program())
        try:
            assert_close(run(own_program, feed, fetches), expected)
        except (AssertionError, ValueError) as error:
            raise AssertionError(f"{title}:\n{own_program}") from error
    return len(numbers)


def transformer_block(splits):
    """Build a model and its optimizer with the named splits, and return the variables to fetch."""
    ids = static.data("ids", [-1, 5], "int64")
    labels = static.data("labels", [-1, 5], "int64")
    table = nn.Embedding(11, 6, padding_idx=0)
    norm = nn.LayerNorm(6)
    query = nn.Linear(6, 6)
    up = nn.Linear(6, 7)
    down = nn.Linear(7, 6)
    head = nn.Linear(6, 11)

    # The batch norm's statistics must be those of the whole batch.
    batch_norm = nn.BatchNorm1D(6, data_format="NLC")
    x = batch_norm(table(ids))
    heads = query(norm(x)).reshape([0, 0, 2, 3]).transpose([0, 2, 1, 3])
    attended = nn.functional.softmax(train.matmul(heads, heads, transpose_y=True)) @ heads
    x = x + attended.transpose([0, 2, 1, 3]).reshape([0, 0, 6])
    x = x + down(nn.Dropout(0.2)(nn.functional.gelu(up(x))))
    # The second term broadcasts one sample against the whole batch.
    loss = nn.functional.cross_entropy(head(x), labels) + (x * x[:1]).mean() / 10

    data_dim = mesh.dim_names[0]
    model_dim = mesh.dim_names[-1]
    annotations = {
        "data": (ids, [data_dim, None]),
        "column": (up.weight, [None, model_dim]),
        "row": (down.weight, [model_dim, None]),
        "table": (table.weight, [model_dim, None]),
    }
    for name in splits.split():
        variable, spec = annotations[name]
        static.shard_tensor(variable, mesh, spec)
    _, pairs = train.optimizer.Momentum(0.1).minimize(loss)
    return [loss, x, batch_norm._mean, batch_norm._variance, *itertools.chain.from_iterable(pairs)]


def trained(main, startup, fetches, reloads=False):
    """Take three steps, and return the last fetches. With `reloads`, save and load after each."""
    train.seed(1)
    with static.scope_guard(static.Scope()):
        static.Executor().run(startup)
        for rows in 7, 1, 4:  # With one row, some ranks get none.
            ids, labels = np.random.default_rng(rows).integers(11, size=(2, rows, 5))
            results = static.Executor().run(main, {"ids": ids, "labels": labels}, fetches)
            if reloads:
                static.save(main, "state")
                static.global_scope().clear()
                static.load(main, "state")
                group.barrier()
    return results


def check_training(splits):
    main = static.Program()
    startup = static.Program()
    with static.program_guard(main, startup):
        fetches = transformer_block(splits)
    own_main, own_startup = static.parallelize(main, startup)
    sharded = trained(own_main, own_startup, fetches, reloads=True)
    assert_close(sharded, trained(main, startup, fetches), tolerance=2e-5)


checked = sum(check_case(title, op, example) for title, (op, example) in CASES.items())
for splits in "data", "column", "row", "column row", "data column row", "data table":
    check_training(splits)
print(f"{checked} shardings equal the serial program")
