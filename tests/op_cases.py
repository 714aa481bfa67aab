"""Every example of the op table, as inputs and as a program."""

import numpy as np

from oarlock import train
from oarlock.graph.dispatch import apply
from oarlock.graph.table import OPS, Ids, Positive
from oarlock.train import static

CASES = {
    f"{name}-{n}": (op, each) for name, op in OPS.items() for n, each in enumerate(op.examples)
}


def draw(example):
    random, arrays = np.random.default_rng(0), []
    for kind in example.inputs:
        if isinstance(kind, Ids):
            arrays.append(random.integers(kind.below, size=kind.shape))
        elif isinstance(kind, Positive):
            arrays.append(random.uniform(0.2, 1.5, kind.shape))
        else:
            arrays.append(np.array(random.uniform(0.2, 1.5, kind) * random.choice([-1, 1], kind)))
    return arrays


def weighted(output):
    """A loss to which each element matters differently."""
    shape = output.shape
    return output * np.cos(np.arange(np.prod(shape, dtype=int))).reshape(shape).astype(output.dtype)


def wanted(op, inputs):
    return [index for index in range(len(inputs)) if op.gradient(index)]


def eager(op, example, arrays):
    """The output, and then the gradients."""
    train.seed(0)
    inputs = [train.to_tensor(array, stop_gradient=False) for array in arrays]
    output = apply(op, *inputs, **example.attrs)
    if output.stop_gradient:
        return [output.numpy()]
    weighted(output).backward()
    return [output.numpy(), *(inputs[index].grad.numpy() for index in wanted(op, inputs))]


def build(op, example, arrays, annotate=lambda inputs, output: None):
    """A program, its feed, and the fetches that `eager` corresponds to."""
    program = static.Program()
    with static.program_guard(program):
        inputs = [static.data(f"x{i}", a.shape, a.dtype) for i, a in enumerate(arrays)]
        for each in inputs:
            each.stop_gradient = False
        output = apply(op, *inputs, **example.attrs)
        annotate(inputs, output)
        fetches = [output]
        if not output.stop_gradient:
            static.append_backward(weighted(output))
            fetches += [f"x{index}@GRAD" for index in wanted(op, inputs)]
    return program, {f"x{index}": array for index, array in enumerate(arrays)}, fetches


def run(program, feed, fetches):
    train.seed(0)
    return static.Executor().run(program, feed, fetches)


def assert_close(got, expected, tolerance=1e-12):
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)
