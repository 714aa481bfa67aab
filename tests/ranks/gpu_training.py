"""A rank program: every op and every optimizer step gives on the GPU what it does on the CPU."""

import sys
from pathlib import Path

import cupy
import numpy as np

sys.path.append(str(Path(__file__).parent.parent))
from op_cases import CASES, assert_close, build, draw, eager, run

from oarlock import train
from oarlock.train import nn, static
from oarlock.train.regularizer import L1Decay

assert train.get_device().startswith("gpu")


def on_both(work, *arguments):
    results = []
    for device in "cpu", "gpu":
        train.set_device(device)
        results.append(work(*arguments))
    return results


def trained(name, clip, copies):
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup), static.scope_guard(static.Scope()):
        temperature = train.create_parameter([], default_initializer=nn.initializer.Constant(2))
        output = static.fc(static.data("x", [-1, 3]), 2, activation="tanh")
        loss = (output / temperature).square().mean()
        getattr(train.optimizer, name)(0.1, grad_clip=clip).minimize(loss)
        run(startup, {}, [])
        program = static.CompiledProgram(main).with_data_parallel(
            places=[train.get_device()] * copies
        )
        for _ in range(3):
            weights = run(program, {"x": np.eye(5, 3, dtype="float32")}, main.all_parameters())
    return weights


def looped(make_optimizer):
    """Run an eager loop with a loader, an optimizer and the metrics."""
    train.seed(0)
    ids = train.to_tensor(np.arange(12) % 5)
    dataset = train.io.TensorDataset([ids, ids.astype("float32") > 2])
    model = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.Linear(3, 2))
    optimizer = make_optimizer(model.parameters())
    accuracy, auc = train.metric.Accuracy(), train.metric.Auc(num_thresholds=7)
    on_host = list(zip(ids.tolist(), ids.numpy() > 2, strict=True))
    for data, workers in (dataset, 0), (train.io.Subset(dataset, range(8)), 0), (on_host, 1):
        for x, labels in train.io.DataLoader(data, batch_size=4, shuffle=True, num_workers=workers):
            assert str(x.place) == train.get_device()
            logits = model(x)
            nn.functional.cross_entropy(logits, labels.astype("int64")).backward()
            optimizer.step()
            optimizer.clear_grad()
            accuracy.update(accuracy.compute(logits, labels))
            auc.update(nn.functional.softmax(logits), labels)
    metrics = np.array([accuracy.accumulate(), auc.accumulate()])
    return [metrics, *(each.numpy() for each in model.parameters())]


def with_arrays_as_operands(xp):
    """`xp` makes the arrays, whichever device the tensors are on."""
    x, rows = train.to_tensor(np.arange(6.0).reshape(3, 2)), xp.array([2, -3, -1], "int8")
    scale = train.create_parameter([2], default_initializer=nn.initializer.Assign(xp.ones(2)))
    results = [x + xp.ones(2), xp.ones(2, "int32") - x, x[rows], x[rows[1, ...]], x @ xp.ones(2)]
    results += [train.maximum(x, xp.array(2.5)), x * scale, x == xp.ones(2)]
    assert {str(each.place) for each in results} == {train.get_device()}
    program = static.Program()
    with static.program_guard(program):
        constants = (static.data("x", [3, 2], "float64") * xp.full(2, 3.0))[rows]
    return [each.numpy() for each in results] + run(program, {"x": x}, [constants])


def classifier_loss(dtype, ignore):
    """This goes through each op that has a kernel of its own, with inputs that are not plain."""
    random = np.random.default_rng(0)
    train.seed(0)
    table = train.to_tensor(30 * random.normal(size=(5, 7)), dtype, stop_gradient=False)
    ids = train.to_tensor(random.integers(7, size=(4, 3)), "uint8").T
    labels = train.to_tensor(random.choice([0, 1, 4, ignore], (3, 8)), "int32")[:, ::2]
    logits = nn.functional.dropout(nn.functional.relu(table.T[ids]), 0.3)
    losses = nn.functional.cross_entropy(logits, labels, ignore_index=ignore, reduction="none")
    (losses * losses.detach().tanh()).mean().backward()
    return losses.numpy(), table.grad.numpy()


def everyday_operations():
    x = train.to_tensor(np.arange(12.0).reshape(4, 3) % 5, "float32", stop_gradient=False)
    norm = nn.BatchNorm1D(3)
    y = norm(x)
    y[y > 1] = 0.5
    y[:, [0, 2]].backward()
    plain = x.detach().clone()
    plain[1, ::2] = [7, 8]
    assert str(y.cpu().place) == "cpu"
    return [each.numpy() for each in (y, x.grad, norm._variance, plain)]


def error_of(work):
    try:
        work()
    except ValueError as error:
        return str(error)
    raise AssertionError("there was no error")


def bad_ids_are_named():
    x, ids = train.ones([3, 2]), train.to_tensor([0, -1])
    assert error_of(lambda: x[[3]]) == "the id 3 is not among 0 to 2"
    line = sys._getframe().f_lineno + 1
    message = error_of(lambda: x[ids].sum().item())
    assert message.startswith("the id -1 is not among 0 to 2; the GPU met it at ")
    assert message.endswith(f"gpu_training.py:{line}")
    assert error_of(lambda: x[:, ids].numpy()).startswith("the id -1 is not among 0 to 1")
    loss = nn.functional.cross_entropy(x, train.to_tensor([0, 2, 1]))
    assert error_of(loss.numpy).startswith("the label 2 is not among 0 to 1")
    on_host = train.to_tensor([0, 1, 1], place="cpu")
    for mixed in lambda: x[on_host], lambda: nn.functional.cross_entropy(x, on_host):
        assert "got tensors on cpu and gpu" in error_of(mixed)
    assert x[cupy.array([0, -1])].sum().item() == 4


def tiny_probabilities():
    logits = train.to_tensor([0.0, -95.0])
    return nn.functional.softmax(logits).numpy()[1], nn.functional.log_softmax(logits).numpy()[1]


for op, example in CASES.values():
    expected, got = on_both(eager, op, example, draw(example))
    assert_close(got, expected, 1e-10)
    assert_close(run(*build(op, example, draw(example))), expected, 1e-10)
for name, clip in {
    "SGD": nn.ClipGradByValue(0.01),
    "Momentum": nn.ClipGradByNorm(0.01),
    "Adagrad": nn.ClipGradByGlobalNorm(0.01),
    "Adam": None,
    "AdamW": None,
}.items():
    assert_close(*on_both(trained, name, clip, 2), 1e-5)
for make_optimizer in (
    lambda all: train.optimizer.Adagrad(0.1, 0.01, all, L1Decay(0.01), nn.ClipGradByNorm(0.1)),
    lambda all: train.optimizer.Adam(0.1, parameters=all, lazy_mode=True),
    lambda all: train.optimizer.SGD(0.1, all, grad_clip=nn.ClipGradByValue(0.1)),
):
    assert_close(*on_both(looped, make_optimizer), 1e-4)
for xp in np, cupy:
    assert_close(*on_both(with_arrays_as_operands, xp))
for dtype, tolerance in ("float64", 1e-10), ("float32", 1e-4), ("float16", 0.1):
    for ignore in -100, 3:
        assert_close(*on_both(classifier_loss, dtype, ignore), tolerance)
assert_close(*on_both(everyday_operations), 1e-5)
bad_ids_are_named()
# As the manual says, CuPy turns denormal numbers into zero, and log_softmax does not need them.
on_cpu, on_gpu = on_both(tiny_probabilities)
assert on_cpu[0] > 0 == on_gpu[0]
assert on_cpu[1] == on_gpu[1] == -95
print("the same as on the CPU")
