"""Runs the examples of the op table, in eager mode and as programs, for the tests to compare."""

import numpy as np

from oarlock import train
from oarlock.graph.dispatch import apply
from oarlock.graph.table import OPS, Fraction, Ids, Positive
from oarlock.train import static

# Each case is an op with one of its examples, under a name such as "matmul-0".
CASES = {
    f"{name}-{number}": (op, example)
    for name, op in OPS.items()
    for number, example in enumerate(op.examples)
}


def draw(example):
    """Return input arrays for an example. Floats keep away from 0, where some ops have a kink."""
    random = np.random.default_rng(0)
    arrays = []
    for spec in example.inputs:
        if isinstance(spec, Ids):
            arrays.append(random.integers(spec.below, size=spec.shape))
        elif isinstance(spec, Positive):
            arrays.append(random.uniform(0.2, 1.5, spec.shape))
        elif isinstance(spec, Fraction):
            arrays.append(random.uniform(0.1, 0.9, spec.shape))
        else:
            arrays.append(np.array(random.uniform(0.2, 1.5, spec) * random.choice([-1, 1], spec)))
    return arrays


def weighted(output):
    """Give each element another weight, so that a gradient in the wrong position is noticed."""
    size = np.prod(output.shape, dtype=int)
    weights = np.cos(np.arange(size)).reshape(output.shape)
    return output * weights.astype(output.dtype)


def differentiable(op, inputs):
    """Return the indices of the inputs that have a gradient."""
    return [index for index in range(len(inputs)) if op.gradient(index)]


def eager(op, example, arrays):
    """Run the op in eager mode, and return its output followed by its inputs' gradients."""
    train.seed(0)
    inputs = [train.to_tensor(array, stop_gradient=False) for array in arrays]
    output = apply(op, *inputs, **example.attrs)
    if output.stop_gradient:
        return [output.numpy()]
    weighted(output).backward()
    gradients = [inputs[index].grad.numpy() for index in differentiable(op, inputs)]
    return [output.numpy(), *gradients]


def build(op, example, arrays, annotate=None):
    """Return a program, its feed, and the fetches that correspond to what `eager` returns.

    `annotate(inputs, output)` may shard the op's variables.
    """
    feed = {f"x{index}": array for index, array in enumerate(arrays)}
    program = static.Program()
    with static.program_guard(program):
        inputs = [static.data(name, array.shape, array.dtype) for name, array in feed.items()]
        for each in inputs:
            each.stop_gradient = False
        output = apply(op, *inputs, **example.attrs)
        if annotate:
            annotate(inputs, output)
        fetches = [output]
        if not output.stop_gradient:
            static.append_backward(weighted(output))
            fetches += [f"x{index}@GRAD" for index in differentiable(op, inputs)]
    return program, feed, fetches


def run(program, feed, fetches):
    """Run a program with the same seed as `eager` uses."""
    train.seed(0)
    return static.Executor().run(program, feed, fetches)


def assert_close(got, expected, tolerance=1e-12):
    """Compare two lists of arrays, including their shapes and dtypes."""
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)
