"""A script for Paddle and for compat, which saves generated cases or checks the other's files.

`paddle_files.py write FOLDER check FOLDER` does each of its tasks in turn. The writer saves a
model and its optimizer, trains on, and notes the result. The checker loads both into new objects,
and must reach that result too.
"""

import itertools
import sys
import warnings

import numpy as np
import paddle
from paddle import nn, optimizer
from paddle.optimizer import lr

OPTIMIZERS = [
    (optimizer.SGD, {}),
    (optimizer.Momentum, {"momentum": 0.8}),
    (optimizer.Momentum, {"use_nesterov": True, "weight_decay": 0.01}),
    (optimizer.Adagrad, {"epsilon": 1e-3}),
    (optimizer.Adagrad, {"initial_accumulator_value": 0.5}),
    (optimizer.Adam, {"epsilon": 1e-3}),
    (optimizer.Adam, {"epsilon": 1e-3, "beta1": 0.95, "beta2": 0.5}),
    (optimizer.AdamW, {"epsilon": 1e-3}),
]
RATES = [
    lambda: 0.02,
    lambda: lr.StepDecay(0.05, 2, 0.7),
    lambda: lr.LinearWarmup(lr.CosineAnnealingDecay(0.05, 20), 3, 0.01, 0.05),
    lambda: lr.ReduceOnPlateau(0.05, factor=0.8, patience=1),
]
DTYPES = "bool uint8 int8 int16 int32 int64 float16 float32 float64"


class DNNModel(nn.Layer):
    """This has a parameter of each kind that gets its name, or its state, in another way."""

    def __init__(self, width, sparse):
        super().__init__()
        self.table = nn.Embedding(5, width, sparse=sparse)
        self.scale = self.create_parameter([width])
        self.shift = paddle.create_parameter([width], "float32", is_bias=True)
        self.unused = nn.Linear(1, 1)
        self.frozen = nn.Linear(width, width, weight_attr=paddle.ParamAttr(trainable=False))
        self.hidden = nn.Linear(width, width, weight_attr=paddle.ParamAttr(name="given"))
        self.tied = self.hidden
        self.norms = nn.LayerList([nn.BatchNorm1D(width), nn.BatchNorm(width), nn.LayerNorm(width)])

    def forward(self, ids, noise):
        x = self.frozen(self.table(ids) * self.scale + self.shift)
        x = self.tied(self.hidden(x).tanh()) + noise
        return self.norms[0](x) + self.norms[1](x) * self.norms[2](x)


class Training:
    def __init__(self, number, kind, options, make_rate):
        self.random = np.random.default_rng(number)
        self.width = int(self.random.integers(3, 7))
        self.steps_before_saving = int(self.random.integers(1, 9))
        self.model = DNNModel(self.width, sparse=kind is optimizer.Adam and number % 2 == 0)
        self.rate = make_rate()
        self.optimizer = kind(self.rate, parameters=self.model.parameters(), **options)

    def train(self, steps, seed):
        """Take some steps, and return all that they have led to as one array."""
        random = np.random.default_rng(seed)
        for _ in range(steps):
            ids = paddle.to_tensor(random.permutation(10) % 5)
            # The noise keeps the norms' variances large, or they would magnify rounding.
            noise, target = paddle.to_tensor(random.normal(size=(2, 10, self.width)), "float32")
            (self.model(ids, noise) - target).square().mean().backward()
            self.optimizer.step()
            self.optimizer.clear_grad()
            if isinstance(self.rate, lr.ReduceOnPlateau):
                self.rate.step(random.random())
            elif isinstance(self.rate, lr.LRScheduler):
                self.rate.step()
        self.model.eval()
        outputs = self.model(ids, noise).numpy()
        self.model.train()
        weights = [each.numpy().ravel() for _, each in sorted(self.model.named_parameters())]
        return np.concatenate([outputs.ravel(), *weights, [self.optimizer.get_lr()]])


def trainings():
    for number, ((kind, options), rate) in enumerate(itertools.product(OPTIMIZERS, RATES)):
        with paddle.utils.unique_name.guard():
            yield number, Training(number, kind, options, rate)


def nested(random, depth):
    """Return a tensor, a plain value, or a container of more such values."""
    choice = random.integers(6 if depth else 3)
    if choice < 2:
        shape = random.integers(0, 4, size=random.integers(3))
        array = np.asarray(random.uniform(0, 100, shape)).astype(random.choice(DTYPES.split()))
        return paddle.to_tensor(array)
    if choice == 2:
        return [None, True, 2**70, 0.5, "é"][random.integers(5)]
    items = [nested(random, depth - 1) for _ in range(random.integers(4))]
    if choice == 3:
        return items
    if choice == 4:
        return tuple(items)
    return {f"key{index}": item for index, item in enumerate(items)}


def containers():
    for number in range(60):
        random = np.random.default_rng(number)
        yield number, {"first": nested(random, 3), "second": nested(random, 2)}


def plain(value):
    if isinstance(value, paddle.Tensor):
        return str(value.dtype), list(value.shape), value.numpy().tobytes()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    return value


def write(folder):
    for number, case in trainings():
        case.train(case.steps_before_saving, seed=number)
        paddle.save(case.model.state_dict(), f"{folder}/{number}.pdparams", 2 + number % 3)
        paddle.save(case.optimizer.state_dict(), f"{folder}/{number}.pdopt", 2 + number % 3)
        np.save(f"{folder}/{number}.npy", case.train(4, seed=1000))
    for number, value in containers():
        paddle.save(value, f"{folder}/nested{number}.pdparams", protocol=2 + number % 3)


def check(folder):
    for number, case in trainings():
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Skip loading for (?!tied)")
            case.model.set_state_dict(paddle.load(f"{folder}/{number}.pdparams"))
        case.optimizer.set_state_dict(paddle.load(f"{folder}/{number}.pdopt"))
        expected = np.load(f"{folder}/{number}.npy")
        found = case.train(4, seed=1000)
        np.testing.assert_allclose(found, expected, rtol=0, atol=5e-4, err_msg=f"case {number}")
    for number, value in containers():
        assert plain(paddle.load(f"{folder}/nested{number}.pdparams")) == plain(value), number
    print("checked")


paddle.seed(0)
for task, folder in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
    {"write": write, "check": check}[task](folder)
