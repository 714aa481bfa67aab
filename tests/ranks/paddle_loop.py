"""A Paddle script that runs generated cases of the parts of a training loop.

`paddle_loop.py FILE` writes each case's results as JSON. The test runs it on Paddle and under
oarlock.compat, and compares the files. The cases come from a seed, so they are the same in both.
"""

import json
import random
import sys

import numpy as np
import paddle
from paddle import io, nn
from paddle.optimizer import lr
from paddle.regularizer import L1Decay, L2Decay  # noqa: F401 (The cases are given as text.)

choices = random.Random(0)
numbers = np.random.default_rng(0)
results = {}


def pick(*options):
    return choices.choice(options)


def record(title, values):
    results[f"{len(results)}: {title}"] = values


def schedule_source():
    """Return the text of a call that makes a schedule. It also serves as the case's title."""
    rate, gamma = pick(0.3, 0.05), pick(0.1, 0.5, 0.9)
    steps = choices.randint(1, 9)
    marks = sorted(choices.sample(range(20), 3))
    return pick(
        f"lr.ExponentialDecay({rate}, {gamma}, last_epoch={pick(-1, 3)})",
        f"lr.NaturalExpDecay({rate}, {gamma})",
        f"lr.InverseTimeDecay({rate}, {gamma})",
        f"lr.StepDecay({rate}, {steps}, {gamma})",
        f"lr.MultiStepDecay({rate}, {marks}, {gamma})",
        f"lr.PiecewiseDecay({marks}, {[0.1, 0.2, 0.05, 0.01, 0.03][: pick(4, 5)]})",
        f"lr.PolynomialDecay({rate}, {steps}, 0.01, {pick(0.5, 1.0, 2.0)}, {pick(True, False)})",
        f"lr.CosineAnnealingDecay({rate}, {steps}, {pick(0, 0.01)})",
        f"lr.NoamDecay({pick(16, 512)}, {steps}, {rate})",
        f"lr.LambdaDecay({rate}, lambda epoch: {gamma} ** epoch)",
        f"lr.LinearWarmup({rate}, {steps}, 0.0, {rate})",
        f"lr.LinearWarmup(lr.CosineAnnealingDecay({rate}, 7), {steps}, 0.01, {rate})",
    )


def schedules():
    for _ in range(120):
        source = schedule_source()
        schedule = eval(source)
        rates = [schedule()]
        for epoch in [None] * 22 + [4, None]:
            schedule.step(epoch)
            rates.append(schedule())
        record(source, [rates, schedule.state_dict()])
    for _ in range(30):
        arguments = [0.5, pick("min", "max"), 0.5, pick(0, 2), pick(0.0, 0.2), pick("rel", "abs")]
        arguments += [pick(0, 2), pick(0, 0.1)]
        schedule = lr.ReduceOnPlateau(*arguments)
        rates = []
        for metric in numbers.normal(size=25).tolist():
            schedule.step(metric)
            rates.append(schedule())
        record(f"ReduceOnPlateau{arguments}", [rates, schedule.state_dict()])


def attr(shape):
    options = pick(
        "",
        "",
        "learning_rate=0.5",
        "regularizer=L2Decay(0.2)",
        "regularizer=L1Decay(0.1), learning_rate=2.0",
        "need_clip=False",
    )
    first_values = nn.initializer.Assign(numbers.normal(size=shape).astype("float32"))
    return eval(
        f"paddle.ParamAttr(initializer=first, {options})", globals(), {"first": first_values}
    )


class Model(nn.Layer):
    def __init__(self, sparse):
        super().__init__()
        self.rows = nn.Embedding(12, 3, sparse=sparse, weight_attr=attr([12, 3]))
        self.hidden = nn.Linear(3, 4, attr([3, 4]), attr([4]))
        self.last = nn.Linear(4, 1, attr([4, 1]), attr([1]))

    def forward(self, ids):
        return (self.last(paddle.tanh(self.hidden(self.rows(ids)))) - 1).square().mean()


def clip_source():
    return pick(
        "None",
        "nn.ClipGradByValue(0.2)",
        "nn.ClipGradByValue(0.5, -0.1)",
        "nn.ClipGradByNorm(0.3)",
        f"nn.ClipGradByGlobalNorm({pick(0.5, 5.0)})",
    )


def optimizer_source(may_have_groups):
    name, options, group_options = pick(
        ("SGD", "", ""),
        ("Momentum", f"use_nesterov={pick(True, False)}", "'momentum': 0.5"),
        ("Adagrad", f"initial_accumulator_value={pick(0.0, 0.3)}, epsilon=1e-3", ""),
        ("Adam", "epsilon=1e-3", "'beta1': 0.7"),
        ("AdamW", "epsilon=1e-3", "'beta2': 0.9"),
    )
    decay = pick("None", "0.1", "L2Decay(0.05)", "L1Decay(0.05)")
    if name == "AdamW":
        decay = "0.1"
    parameters = "all"
    # Paddle's Momentum would add a group's L2 term to the optimizer's L1 term.
    if may_have_groups and pick(True, False) and (name, decay) != ("Momentum", "L1Decay(0.05)"):
        own = pick(
            "", "'learning_rate': 0.3,", "'weight_decay': 0.3,", f"'grad_clip': {clip_source()},"
        )
        parameters = f"[{{'params': all[:2]}}, {{'params': all[2:], {own} {group_options}}}]"
    rate = pick("0.1", "lr.StepDecay(0.1, 2, 0.5)")
    return rate, (
        f"paddle.optimizer.{name}(rate, parameters={parameters}, weight_decay={decay}, "
        f"grad_clip={clip_source()}, {options})"
    )


def make_optimizer(model, rate_source, source):
    rate = eval(rate_source)
    optimizer = eval(source, globals(), {"rate": rate, "all": model.parameters()})
    return optimizer, getattr(rate, "step", lambda: None)


def train_eagerly(model, rate_source, source):
    optimizer, step_schedule = make_optimizer(model, rate_source, source)
    for ids in numbers.integers(12, size=(5, 4)):
        model(paddle.to_tensor(ids)).backward()
        optimizer.step()
        optimizer.clear_grad()
        step_schedule()
    record(source, [each.numpy().tolist() for each in model.parameters()])


def eager_optimizers():
    for _ in range(150):
        train_eagerly(Model(sparse=False), *optimizer_source(may_have_groups=True))
    for _ in range(30):
        clip = pick("None", "nn.ClipGradByGlobalNorm(0.5)")
        options = f"lazy_mode={pick(True, True, False)}, grad_clip={clip}"
        source = f"paddle.optimizer.Adam(rate, parameters=all, {options})"
        train_eagerly(Model(sparse=pick(True, True, False)), "0.1", source)


def static_optimizers():
    paddle.enable_static()
    for _ in range(30):
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            model = Model(sparse=False)
            loss = model(paddle.static.data("ids", [-1], "int64"))
            rate_source, source = optimizer_source(may_have_groups=False)
            source = source.replace("ByValue(0.5, -0.1)", "ByNorm(1.0)")  # Paddle's programs
            source = source.replace("ByValue", "ByGlobalNorm")  # cannot clip by value.
            optimizer, step_schedule = make_optimizer(model, rate_source, source)
            optimizer.minimize(loss)
        executor = paddle.static.Executor()
        executor.run(startup)
        losses = []
        for ids in numbers.integers(12, size=(6, 4)):
            losses.append(executor.run(main, {"ids": ids}, [loss])[0].item())
            step_schedule()
        record(f"in a program: {source}", losses)
    paddle.disable_static()


def metrics():
    for _ in range(20):
        auc = paddle.metric.Auc(num_thresholds=pick(1, 10, 4095))
        values = [auc.name(), auc.accumulate()]
        for size in numbers.integers(1, 40, 3):
            chances = numbers.random((size, 1)).round(pick(1, 5)).astype(pick("float32", "float64"))
            labels = numbers.integers(2, size=pick([size], [size, 1]))
            convert = pick(np.asarray, paddle.to_tensor)
            auc.update(convert(np.hstack([1 - chances, chances])), convert(labels))
            values.append(float(auc.accumulate()))
        record("Auc", values)
    for _ in range(20):
        accuracy = paddle.metric.Accuracy(pick((1,), (2,), (1, 3)), pick(None, "hits"))
        values = [accuracy.name(), accuracy.accumulate()]
        for size in numbers.integers(1, 40, 3):
            labels = numbers.integers(5, size=size)
            labels = pick(labels, labels[:, None], np.eye(5)[labels])
            scores = paddle.to_tensor(numbers.random((size, 5)))
            correct = accuracy.compute(scores, paddle.to_tensor(labels))
            values += [described(correct), accuracy.update(correct), accuracy.accumulate()]
        record("Accuracy", values)
    for k in 1, 2, 3:
        scores, labels = numbers.random((16, 5)), numbers.integers(5, size=(16, 1))
        share = paddle.metric.accuracy(paddle.to_tensor(scores), paddle.to_tensor(labels), k)
        record("accuracy", described(share))


SAMPLES = {
    "tuple": lambda i: (np.full([2], i, "float32"), i),
    "numbers": lambda i: [i / 2, np.int32(i), i % 2 == 0],
    "dict": lambda i: {"x": np.full([1, 2], i), "name": f"sample {i}", "y": [i, np.ones(1)]},
    "array": lambda i: np.full([2], i, "uint8"),
    "one field": lambda i: (np.full([2], i, "float64"),),
}


class Indexed(io.Dataset):
    def __init__(self, sample, length):
        self.sample, self.length = sample, length

    def __getitem__(self, index):
        return self.sample(index)

    def __len__(self):
        return self.length


class Stream(io.IterableDataset):
    def __init__(self, sample, length, is_shared):
        self.sample, self.length, self.is_shared = sample, length, is_shared

    def __iter__(self):
        indices = range(self.length)
        worker = io.get_worker_info()
        if worker and self.is_shared:  # The shares are uneven on purpose.
            indices = (indices[:3], indices[3:])[worker.id]
        return map(self.sample, indices)


def described(batch):
    if isinstance(batch, paddle.Tensor):
        return [str(batch.numpy().dtype), batch.shape, batch.numpy().tolist()]
    if isinstance(batch, dict):
        return {key: described(each) for key, each in batch.items()}
    if isinstance(batch, list | tuple):
        return [type(batch).__name__, *map(described, batch)]
    return batch


def loaders():
    for number in range(66):
        kind, length = pick(*SAMPLES), choices.randint(4, 11)
        options = {"batch_size": pick(1, 3, 4), "drop_last": pick(True, False)}
        if number < 6:
            options["num_workers"] = 2
        elif kind in ("tuple", "array") and pick(True, False):
            options = pick({"batch_size": None}, {"batch_size": 2, "collate_fn": lambda x: x[-1]})
        dataset = Indexed(SAMPLES[kind], length)
        if number % 3:
            dataset = Stream(SAMPLES[kind], length, is_shared=number % 3 == 1)
        batches = [described(batch) for batch in io.DataLoader(dataset, **options)]
        record(f"{type(dataset).__name__} of {kind}, {list(options)}", batches)

    tensors = [
        paddle.to_tensor(numbers.random((8, 2))),
        paddle.to_tensor(numbers.integers(9, size=8)),
    ]
    dataset = io.TensorDataset(tensors)
    for data in dataset, io.Subset(dataset, [5, 0, 3, 3]):
        for sampler in (
            io.BatchSampler(data, batch_size=3, drop_last=True),
            io.BatchSampler(sampler=io.SequenceSampler(data), batch_size=3),
            io.DistributedBatchSampler(data, 2, num_replicas=2, rank=1, shuffle=True),
        ):
            loader = io.DataLoader(data, batch_sampler=sampler)
            passes = [[described(batch) for batch in loader()] for _ in range(2)]
            record(type(sampler).__name__, [len(loader), passes])
    for lengths in [0.5, 0.5], [0.3, 0.3, 0.4], [2, 6]:
        record("random_split", [len(each) for each in io.random_split(dataset, lengths)])


for part in schedules, loaders, metrics, eager_optimizers, static_optimizers:
    part()
with open(sys.argv[1], "w") as file:
    json.dump(results, file)
