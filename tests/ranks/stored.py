"""Every kind of file that users store. `stored.py write FOLDER` makes the samples of a format.

Each is written after some steps, and the predictions after some more are noted beside it.
`stored.py check FOLDER` starts from other weights, loads, and must arrive at the same.
"""

import json
import sys
from pathlib import Path

import numpy as np

from oarlock import fleet, train
from oarlock.train import nn, static

WRITING, FOLDER = sys.argv[1] == "write", Path(sys.argv[2])
X = np.linspace(-1, 1, 40, dtype="float32").reshape(10, 4)


def settle(name, result):
    path = FOLDER / f"{name}.expected.json"
    if WRITING:
        path.write_text(json.dumps(result.tolist()) + "\n")
    np.testing.assert_allclose(result, json.loads(path.read_text()), rtol=1e-4, atol=1e-5)
    print(name)


def eager():
    model = nn.Sequential(nn.Linear(4, 5), nn.Dropout(), nn.LayerNorm(5), nn.Linear(5, 1))
    adam = train.optimizer.Adam(0.1 if WRITING else 7, parameters=model.parameters())
    sampler = train.io.DistributedBatchSampler(X, 2, shuffle=True)
    path = FOLDER / "eager.safetensors"
    checkpoint = train.Checkpoint(path, model=model, adam=adam, sampler=sampler)
    step = 0 if WRITING else checkpoint.restore()["step"]
    while sampler.epoch < 2:
        for batch in sampler:
            model(train.to_tensor(X[batch])).square().mean().backward()
            adam.step()
            adam.clear_grad()
            if (step := step + 1) == 7:
                checkpoint.save(step=step, best=float("inf"))
    settle("eager", np.append(model.eval()(train.to_tensor(X)).numpy(), step))


def program(name, wrap, start, save, load):
    """Half of each table's rows are never trained, and the loader's initializers differ."""
    train.enable_static()
    ids, make = static.data("ids", [-1], "int64"), nn.initializer
    starts = make.XavierUniform(), make.Normal(0, 2), make.Constant(0.5), make.Assign(X[:, :2])
    rows = [
        nn.Embedding(10, 2, sparse=True, weight_attr=each if WRITING else None)(ids)
        for each in starts
    ]
    rows.append(static.sparse_embedding(ids * -(2**40), [9 if WRITING else 9000, 2]))
    output = static.fc(nn.LayerNorm(10)(train.concat(rows, 1)), 1)
    main = static.default_main_program()
    test = main.clone(for_test=True)
    wrap(train.optimizer.Adam(0.1)).minimize(output.square().mean())
    executor = static.Executor()
    start(executor)
    for step in range(4):
        if step == 2:
            (save if WRITING else load)(main)
        executor.run(feed={"ids": [step, 4] if WRITING or step >= 2 else [9]})
    settle(name, executor.run(test, {"ids": list(range(10))}, [output])[0])


def start_alone(executor):
    executor.run(static.default_startup_program())


def start_with_servers(executor):
    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
        sys.exit()
    start_alone(executor)
    fleet.init_worker()


train.seed(int(WRITING))
fleet.init()
if fleet.server_num():
    tables = FOLDER / "tables"
    program(
        "tables",
        fleet.distributed_optimizer,
        start_with_servers,
        lambda _: fleet.save(tables),
        lambda _: fleet.load_model(tables),
    )
else:
    eager()
    file = FOLDER / "program.safetensors"
    program(
        "program",
        lambda optimizer: optimizer,
        start_alone,
        lambda main: static.save(main, file),
        lambda main: static.load(main, file),
    )
