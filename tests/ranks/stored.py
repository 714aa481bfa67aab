"""A rank program that writes or checks a sample of every kind of file that users store.

`stored.py write FOLDER` saves each file after some steps of training. It then takes more steps, and
notes the model's predictions beside the file.

`stored.py check FOLDER` starts from other weights and settings, and loads each file. After the same
further steps it must arrive at the same predictions.
"""

import json
import sys
from pathlib import Path

import numpy as np

from oarlock import fleet, train
from oarlock.train import nn, static

WRITING = sys.argv[1] == "write"
FOLDER = Path(sys.argv[2])
X = np.linspace(-1, 1, 40, dtype="float32").reshape(10, 4)


def by_mode(writing, checking):
    """Choose a setting that is wrong on purpose when checking, so that a load must restore it."""
    if WRITING:
        return writing
    return checking


def compare(name, predictions):
    """Compare predictions with the noted ones. When writing, note them first."""
    path = FOLDER / f"{name}.expected.json"
    if WRITING:
        path.write_text(json.dumps(predictions.tolist()) + "\n")
    np.testing.assert_allclose(predictions, json.loads(path.read_text()), rtol=1e-4, atol=1e-5)
    print(name)


def train_eagerly():
    model = nn.Sequential(nn.Linear(4, 5), nn.Dropout(), nn.LayerNorm(5), nn.Linear(5, 1))
    adam = train.optimizer.Adam(by_mode(writing=0.1, checking=7), parameters=model.parameters())
    sampler = train.io.DistributedBatchSampler(X, 2, shuffle=True)
    path = FOLDER / "eager.safetensors"
    checkpoint = train.Checkpoint(path, model=model, adam=adam, sampler=sampler)
    step = 0
    if not WRITING:
        step = checkpoint.restore()["step"]
    while sampler.epoch < 2:
        for batch in sampler:
            model(train.to_tensor(X[batch])).square().mean().backward()
            adam.step()
            adam.clear_grad()
            step += 1
            if step == 7:
                checkpoint.save(step=step, best=float("inf"))
    compare("eager", np.append(model.eval()(train.to_tensor(X)).numpy(), step))


def model_with_tables():
    """Build a model with a sparse table for each kind of initializer, and return its output."""
    ids = static.data("ids", [-1], "int64")
    initializers = [
        nn.initializer.XavierUniform(),
        nn.initializer.Normal(0, 2),
        nn.initializer.Constant(0.5),
        nn.initializer.Assign(X[:, :2]),
    ]
    rows = []
    for initializer in initializers:
        attr = by_mode(writing=initializer, checking=None)
        rows.append(nn.Embedding(10, 2, sparse=True, weight_attr=attr)(ids))
    rows.append(static.sparse_embedding(ids * -(2**40), [by_mode(writing=9, checking=9000), 2]))
    return static.fc(nn.LayerNorm(10)(train.concat(rows, 1)), 1)


def train_program(name, optimizer, start, save, load):
    """Train half of each table's rows. The other half shows whether the initializer is restored."""
    output = model_with_tables()
    main = static.default_main_program()
    test = main.clone(for_test=True)
    optimizer.minimize(output.square().mean())
    executor = static.Executor()
    start(executor)
    for step in 0, 1:
        executor.run(feed={"ids": by_mode(writing=[step, 4], checking=[9])})
    if WRITING:
        save(main)
    else:
        load(main)
    for step in 2, 3:
        executor.run(feed={"ids": [step, 4]})
    (predictions,) = executor.run(test, {"ids": list(range(10))}, [output])
    compare(name, predictions)


def start_alone(executor):
    executor.run(static.default_startup_program())


def start_with_servers(executor):
    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
        sys.exit()
    start_alone(executor)
    fleet.init_worker()


train.seed(by_mode(writing=1, checking=0))
fleet.init()
if fleet.server_num():
    train.enable_static()
    train_program(
        "tables",
        fleet.distributed_optimizer(train.optimizer.Adam(0.1)),
        start=start_with_servers,
        save=lambda main: fleet.save(FOLDER / "tables"),
        load=lambda main: fleet.load_model(FOLDER / "tables"),
    )
else:
    train_eagerly()
    train.enable_static()
    train_program(
        "program",
        train.optimizer.Adam(0.1),
        start=start_alone,
        save=lambda main: static.save(main, FOLDER / "program.safetensors"),
        load=lambda main: static.load(main, FOLDER / "program.safetensors"),
    )
