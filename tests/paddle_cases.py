"""Generates calls of tensor functions and layers, to be run on oarlock and on real Paddle.

`paddle_cases.py FILE` runs them all on whichever `paddle` it imports, and pickles the results.
"""

import itertools
import pickle
import sys

import numpy as np

ROUNDS = 6
DTYPES = ["float32", "float64", "int32", "int64"]


class Draws:
    """Draws the arguments of cases from one seed."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def one_of(self, *choices):
        return choices[self.random.integers(len(choices))]

    def integer(self, low, high):
        return int(self.random.integers(low, high))

    def shape(self, fewest=1, most=3):
        return [self.integer(2, 6) for _ in range(self.integer(fewest, most + 1))]

    def array(self, shape, dtype="float32"):
        """Floats are halves, so that there are ties, and elements that lie exactly on a bound."""
        values = self.random.integers(-8, 9, shape)
        if dtype.startswith("float"):
            values = values / 2
        return np.array(values, dtype)

    def floats(self, shape, dtype="float32"):
        return self.random.normal(size=shape).astype(dtype)

    def mask(self, shape):
        mask = self.random.random(shape) < 0.5
        mask.flat[0] = True
        return mask

    def key(self, shape):
        """Return a key with each kind of item in a random place. No element is picked twice."""
        count = self.integer(1, min(shape) + 1)
        items = []
        for length in shape[: self.integer(1, len(shape) + 1)]:
            ids = self.random.permutation(length)[:count]
            start = self.integer(0, length)
            # Paddle 3.3 crashes on a negative step beside an array.
            stepped = slice(start, None, self.one_of(1, 2))
            choices = start - length, slice(None), stepped, ids, (ids - length).tolist()
            items.append(self.one_of(*choices))
        return tuple(items)


def tensor_cases(p, draw):
    """Yield a name, a function, and the arrays that it takes as tensors."""
    dtype = draw.one_of(*DTYPES)
    shape = draw.shape()
    x = draw.array(shape, dtype)
    y = draw.array(shape[draw.integer(0, len(shape)) :], dtype)
    divisor = y + (y == 0).astype(dtype)
    mask = draw.mask(shape)
    axis = draw.integer(-len(shape), len(shape))
    number = draw.one_of(-3, 2)
    yield "//", lambda x, y: ((x // y).astype("int64"), (9 // y).astype("int64")), x, divisor
    yield "%", lambda x, y: (x % y, x % number, 7 % y), x, divisor
    yield "masks", lambda x, mask: (mask & (x > 0), mask | (x > 0), ~mask), x, mask
    yield "clone", lambda x: x.clone() * p.clone(x), x
    yield "t", lambda x: x.t(), draw.array(draw.shape(1, 2), dtype)
    yield "sign", lambda x: p.sign(x) * x, x
    yield "shape", p.shape, x
    bounds = draw.one_of({"min": -1}, {"max": 2}, {"min": -2, "max": 1}, {"min": 0.5, "max": 2.5})
    yield "clip", lambda x: p.clip(x, **bounds), x
    yield "where", p.where, mask, x, y
    yield "where number", lambda mask, x: p.where(mask, x, 2.5), mask, draw.array(shape)
    yield "where numbers", lambda mask: (p.where(mask, 1.5, 0.0), p.where(mask, 1, 0)), mask
    yield "masked_select", p.masked_select, x, draw.mask(y.shape)
    ids = draw.random.integers(shape[axis], size=draw.one_of((), 4, (3, 1)))
    yield "gather", lambda x, ids: p.gather(x, ids, axis), x, ids
    k, largest = draw.integer(1, shape[axis] + 1), draw.one_of(False, True)
    distinct = draw.random.permutation(x.size).reshape(shape).astype(dtype)
    yield "topk", lambda x: p.topk(x, k, axis, largest), distinct
    yield "topk with ties", lambda x: p.topk(x, k, axis, largest)[0].astype("int64"), x
    after = draw.one_of(False, True)
    yield "scale", lambda x: p.scale(x, number, 3, after), x
    times = [draw.integer(1, 4) for _ in draw.shape(1, 4)]
    yield "tile", lambda x: p.tile(x, times), x
    yield "expand", lambda x: p.expand(x.unsqueeze(-1), [2, -1, *shape[1:], 3]), x
    yield "add_n", lambda *each: p.add_n(list(each)), x, x + 1, x * 3
    diagonal = draw.integer(-2, 3)
    matrices = draw.array(draw.shape(2, 4), dtype)
    yield "triangles", lambda x: (p.tril(x, diagonal), p.triu(x, diagonal)), matrices
    yield "bmm", p.bmm, draw.floats([2, 3, 4]), draw.floats([2, 4, 2])
    near = draw.floats(shape)
    gap = np.float32(draw.one_of(1e-4, 1e-2))
    yield "allclose", lambda x, y: p.allclose(x, y, atol=1e-3), near, near + gap
    yield "one_hot", lambda ids: p.nn.functional.one_hot(ids, 6), ids


def index_cases(p, draw):
    shape = draw.shape(2, 4)
    # Paddle 3.3 gives garbage as the gradient of a float64 value that is assigned through an array.
    x = draw.array(shape, draw.one_of("float32", "float32", "int64"))

    def assigned(x, key, value):
        y = x * 2
        before = y + 1
        if not p.in_dynamic_mode():
            return p.static.setitem(y, key, value) + before
        y[key] = value
        return y + before

    def with_tensors(key):
        return tuple(p.to_tensor(each) if isinstance(each, np.ndarray) else each for each in key)

    for key in [draw.key(shape) for _ in range(6)]:
        yield f"x[{key}]", lambda x, key=key: x[with_tensors(key)], x
        yield f"x[{key}] = 3", lambda x, key=key: assigned(x, with_tensors(key), 3), x
        # Paddle applies the integers first, so the shape may not be NumPy's.
        rest = tuple(slice(None) if isinstance(each, int) else each for each in key)
        value = draw.array(x[rest].shape[draw.one_of(0, -1) :], x.dtype.name)
        yield f"x[{rest}] = value", lambda x, v, key=rest: assigned(x, key, v), x, value
    mask = draw.mask(shape[: draw.integer(1, len(shape) + 1)])
    yield "x[mask]", lambda x, mask: x[mask], x, mask
    yield "x[mask] = 3", lambda x, mask: assigned(x, mask, 3), x, mask
    yield "x[..., mask]", lambda x, mask: x[..., mask], x, draw.mask(shape[-1:])
    ids = draw.random.integers(2, size=(2, 3))
    yield "x[:, ids]", lambda x, ids: x[:, ids], x, ids
    yield "x[ids, ids]", lambda x, ids: x[ids, ids[0]], x, ids


def loss_cases(p, draw):
    functional = p.nn.functional
    dtype = draw.one_of("float32", "float64")
    *samples, classes = shape = draw.shape(2, 3)
    logits = draw.floats(shape, dtype)
    probabilities, targets = draw.random.dirichlet([2] * classes, [2, *samples]).astype(dtype)
    labels = draw.random.integers(classes, size=samples)
    weight = draw.random.uniform(0.5, 2, classes).astype(dtype)
    kinds = ["hard", "column", "ignored", "negative", "soft", "smoothed", "soft and smoothed"]
    for kind, use_softmax, is_weighted in itertools.product(kinds, (False, True), (False, True)):
        options = {"reduction": draw.one_of("mean", "sum", "none"), "use_softmax": use_softmax}
        label = labels
        if kind == "column":
            label = labels[..., None]
        if kind == "ignored":
            options["ignore_index"] = 1
        if kind == "negative":
            label = np.where(labels == 1, -100, labels)
        if "soft" in kind:
            options["soft_label"] = True
            label = targets
        if "smoothed" in kind:
            options["label_smoothing"] = 0.2

        def loss(x, label=label, options=options, is_weighted=is_weighted):
            weights = p.to_tensor(weight) if is_weighted else None
            return p.nn.CrossEntropyLoss(weights, **options)(x, p.to_tensor(label))

        title = f"cross_entropy {kind} {options} weighted={is_weighted}"
        yield title, loss, logits if use_softmax else probabilities

    reduction = draw.one_of("mean", "sum", "none")
    certain = probabilities.round(draw.one_of(0, 3))

    def binary(x):
        weights = p.to_tensor(weight)
        return p.nn.BCELoss(weights, reduction)(x, label=p.to_tensor(targets.round()))

    yield "BCELoss", binary, certain
    column = certain.reshape(-1, 1).astype("float32")
    yield "log_loss", lambda x: functional.log_loss(x, p.to_tensor(column[::-1].round())), column
    mode = draw.one_of("upscale_in_train", "downscale_in_infer")
    yield "dropout", lambda x: functional.dropout(x, 0.3, training=False, mode=mode) * 1, logits

    def kept(x):
        return p.nn.Dropout(0.2, mode=mode)(x).max().astype("int64")

    yield "Dropout", kept, np.full(100, 10.1, dtype)
    slopes = draw.floats(draw.one_of(1, shape[1]), dtype)
    yield "prelu", functional.prelu, draw.array(shape, dtype), slopes


def batch_norm_results(p, draw):
    """Train a layer for three steps, evaluate it, and return all outputs, gradients and state."""
    shape = draw.one_of([1, 3], [5, 3], [4, 3, 3], [1, 3, 3])
    options = {"momentum": draw.one_of(0.9, 0.3), "epsilon": draw.one_of(1e-5, 0.1)}
    if draw.one_of(False, True):
        layer = p.nn.BatchNorm(3, draw.one_of(None, "tanh"), **options)
    else:
        options["use_global_stats"] = draw.one_of(None, None, True)
        layer = p.nn.BatchNorm1D(3, data_format=draw.one_of("NCL", "NLC"), **options)
    sgd = p.optimizer.SGD(0.1, parameters=layer.parameters())
    results = []
    for step in range(4):
        if step == 3:
            layer.eval()
        results += outputs_and_gradients(p, layer, [draw.floats(shape) * 2 + 1])
        sgd.step()
        sgd.clear_grad()
    state = layer.state_dict()
    return [*results, np.array(list(state)), *(each.numpy() for each in state.values())]


def cases(p):
    """Yield a title, a function and its arrays for each case that also works in a program."""
    for seed in range(ROUNDS):
        for make in tensor_cases, index_cases, loss_cases:
            for name, function, *arrays in make(p, Draws(seed)):
                yield f"{seed}: {name}", function, [np.asarray(each) for each in arrays]


def as_list(outputs):
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def outputs_and_gradients(p, function, arrays):
    inputs = [p.to_tensor(each, stop_gradient=each.dtype.kind != "f") for each in arrays]
    outputs = as_list(function(*inputs))
    results = [each.numpy() for each in outputs]
    losses = []
    for output, array in zip(outputs, results, strict=True):
        if array.dtype.kind == "f" and not output.stop_gradient:
            weights = np.cos(np.arange(array.size)).reshape(array.shape).astype(array.dtype)
            losses.append((output * p.to_tensor(weights)).sum())
    if losses:
        sum(losses).backward()
    return results + [each.grad.numpy() for each in inputs if each.grad is not None]


def all_results(p):
    results = {}
    for title, function, arrays in cases(p):
        results[title] = outputs_and_gradients(p, function, arrays)
    for seed in range(4 * ROUNDS):
        draw = Draws(seed)
        results[f"{seed}: batch norm"] = batch_norm_results(p, draw)
        dtype = draw.one_of(None, "int32")
        drawn = p.randint(-2, draw.one_of(1, 3), [2, 100], dtype).numpy()
        blank = p.empty(draw.shape(), dtype).cpu().numpy()
        results[f"{seed}: sources"] = [np.unique(drawn), drawn * 0, np.zeros_like(blank)]
    return results


if __name__ == "__main__":
    import paddle

    with open(sys.argv[1], "wb") as file:
        pickle.dump(all_results(paddle), file)
