"""Batch normalization, which is made of other ops.

Its statistics are sums, which ranks can compute on their parts. So a program whose batch is sharded
normalizes by the whole batch, exactly as the serial program does.
"""

import math
from typing import Any

from oarlock.graph import program, rules
from oarlock.graph.dispatch import apply, checked
from oarlock.graph.ops.layout import cast, unsqueeze
from oarlock.graph.ops.neural import channel_axis
from oarlock.graph.ops.reductions import COUNT
from oarlock.graph.ops.selection import where
from oarlock.graph.ops.sources import ASSIGN
from oarlock.graph.table import define, example
from oarlock.graph.tensor import Tensor
from oarlock.graph.value import no_grad

# This gives true in a program, and false in its clone for testing.
IS_TRAINING = define(
    "is_training",
    lambda xp, *, training: xp.full((), training, bool),
    rule=lambda **_: rules.source(shape=()),
    dtype=lambda **_: bool,
    when_testing={"training": False},
    examples=[example(training=True)],
)


def batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool | None = None,
) -> Any:
    """Give each channel mean 0 and variance 1, and then apply the weight and the bias.

    Training uses the batch's statistics, and moves the running ones toward them by the share
    `1 - momentum`. Otherwise the running ones are used. `use_global_stats` overrides that choice.
    As in Paddle, training passes on a batch with one value in each channel as it is.
    """
    axis = channel_axis(x, data_format)
    for each in running_mean, running_var, weight, bias:
        if each is not None and checked(each).shape != [x.shape[axis]]:
            raise ValueError(
                f"batch_norm for the channels {each.shape} cannot take axis {axis} of {x.shape}"
            )
    others = tuple(each for each in range(x.ndim) if each != axis)

    def spread(vector: Any) -> Any:
        return unsqueeze(vector, [-1] * (x.ndim - 1 - axis))

    def normalized(centred: Any, variance: Any) -> Any:
        factors = (variance + epsilon) ** -0.5
        if weight is not None:
            factors = factors * weight
        if bias is None:
            return centred * spread(factors)
        return centred * spread(factors) + spread(bias)

    if use_global_stats is not None:
        training = not use_global_stats
    if not training:
        return normalized(x - spread(running_mean), running_var)
    if isinstance(x, Tensor) and math.prod(x.shape[each] for each in others) <= 1:
        return x

    mean = x.mean(others)
    centred = x - spread(mean)
    variance = centred.square().mean(others)
    with no_grad():
        new_mean = momentum * running_mean + (1 - momentum) * mean
        new_var = momentum * running_var + (1 - momentum) * variance
    if isinstance(x, Tensor):
        running_mean.set_value(new_mean)
        running_var.set_value(new_var)
        return normalized(centred, variance)

    # A program makes the same choices at each run, since a clone or a feed may change them.
    with program.static_guard():
        is_training = apply(IS_TRAINING, training=True)
    has_several = apply(COUNT, x, axis=others) > 1
    centred = where(is_training, centred, x - spread(running_mean))
    result = normalized(centred, where(is_training, variance, running_var))
    block = program.default_main_program().global_block()
    for running, new in (running_mean, new_mean), (running_var, new_var):
        new = where(is_training & has_several, cast(new, running.dtype), running)
        block.append(ASSIGN, [new], {}, output=running)
    return where(is_training & ~has_several, x, result)


def running_statistics(main: program.Program) -> set[str]:
    """Return the names of the untrained stored values that a program's forward pass updates."""
    forward = [each.output for each in main.global_block().ops if each.role == program.FORWARD]
    return {each.name for each in forward if each.persistable and each.stop_gradient}
