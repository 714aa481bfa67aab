"""A rank program: every op and every optimizer step gives on the GPU what it does on the CPU."""

import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parent.parent))
from op_cases import CASES, assert_close, build, draw, eager, run

from oarlock import train
from oarlock.train import static

assert train.get_device().startswith("gpu")


def on_both(work, *arguments):
    results = []
    for device in "cpu", "gpu":
        train.set_device(device)
        results.append(work(*arguments))
    return results


def trained(name, copies):
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup), static.scope_guard(static.Scope()):
        loss = static.fc(static.data("x", [-1, 3]), 2, activation="tanh").square().mean()
        getattr(train.optimizer, name)(0.1).minimize(loss)
        run(startup, {}, [])
        program = static.CompiledProgram(main).with_data_parallel(
            places=[train.get_device()] * copies
        )
        for _ in range(3):
            weights = run(program, {"x": np.eye(5, 3, dtype="float32")}, main.all_parameters())
    return weights


for op, example in CASES.values():
    expected, got = on_both(eager, op, example, draw(example))
    assert_close(got, expected, 1e-10)
    assert_close(run(*build(op, example, draw(example))), expected, 1e-10)
for name in "SGD", "Momentum", "Adam", "AdamW":
    assert_close(*on_both(trained, name, 2), 1e-5)
print("the same as on the CPU")
