"""Ops that make new values: constants, copies and random numbers."""

from typing import Any

import numpy as np

from oarlock.graph import randomness, rules
from oarlock.graph.dispatch import FILL, apply, as_shape, checked, to_tensor
from oarlock.graph.program import Variable, static_guard
from oarlock.graph.rules import UNKNOWN, Shape
from oarlock.graph.table import define, example, given_dtype
from oarlock.graph.value import method


def _draw(xp: Any, *, shape: Shape, dtype: Any, kind: str, shift: float, scale: float) -> Any:
    """Return `shift + scale * r`, where `kind` names the generator's method that draws `r`."""
    drawn_dtype = "float32"  # NumPy draws only float32 and float64.
    if dtype == "float64":
        drawn_dtype = "float64"
    draw = getattr(randomness.generator(), kind)
    values = np.asarray(draw(shape, drawn_dtype))
    values *= scale
    values += shift
    return xp.asarray(values.astype(dtype, copy=False))


def _draw_truncated(
    xp: Any, *, shape: Shape, dtype: Any, mean: float, std: float, a: float, b: float
) -> Any:
    values = _draw(np, shape=shape, dtype=dtype, kind="standard_normal", shift=mean, scale=std)
    randomness.truncate(values, mean, std, a, b)
    return xp.asarray(values)


_UNIT_INTERVAL = {"dtype": "float64", "kind": "random", "shift": 0.0, "scale": 1.0}

RANDOM = define(
    "random",
    _draw,
    rule=rules.source,
    dtype=given_dtype,
    random=True,
    examples=[example(shape=(4, 3), **_UNIT_INTERVAL)],
)
RANDOM_LIKE = define(
    "random_like",
    lambda xp, x, **attrs: _draw(xp, shape=x.shape, **attrs),
    # This op needs its input whole, because parts would not draw the numbers that the whole does.
    rule=rules.unchanged,
    dtype=given_dtype,
    random=True,
    examples=[example((4, 3), **_UNIT_INTERVAL)],
)
TRUNCATED_NORMAL = define(
    "truncated_gaussian_random",
    _draw_truncated,
    rule=rules.source,
    dtype=given_dtype,
    random=True,
    examples=[example(shape=(4, 3), dtype="float64", mean=1.0, std=2.0, a=-1.0, b=2.0)],
)
RANDOM_INTEGERS = define(
    "randint",
    lambda xp, *, shape, dtype, low, high: xp.asarray(
        randomness.generator().integers(low, high, shape, dtype)
    ),
    rule=rules.source,
    dtype=given_dtype,
    random=True,
    examples=[example(shape=(4, 3), dtype="int32", low=-2, high=5)],
)
SHAPE = define(
    "shape64",
    lambda xp, x: xp.array(x.shape, "int64"),
    rule=lambda x: rules.Rule((x,), (len(x),)),
    dtype=lambda _: "int64",
    examples=[example((4, 3))],
)
FILL_LIKE = define(
    "fill_any_like",
    lambda xp, x, *, value, dtype: xp.full(x.shape, value, dtype),
    dtype=given_dtype,
    examples=[example((4, 3), value=2, dtype="float64")],
)
ASSIGN = define(
    "assign",
    lambda xp, x: x.copy(),
    lambda xp, grad, out, x: grad,
    examples=[example((3, 2))],
)


def full(shape: Any, fill_value: float, dtype: Any = None) -> Any:
    """Return a value whose elements all equal `fill_value`. A number gives float32 by default."""
    if not dtype and isinstance(fill_value, bool):
        dtype = bool
    return apply(FILL, shape=as_shape(shape), value=fill_value, dtype=np.dtype(dtype or "float32"))


def zeros(shape: Any, dtype: Any = None) -> Any:
    return full(shape, 0, dtype)


def empty(shape: Any, dtype: Any = None) -> Any:
    """Return a value whose elements are yet to be assigned."""
    return zeros(shape, dtype)


def ones(shape: Any, dtype: Any = None) -> Any:
    return full(shape, 1, dtype)


def full_like(x: Any, fill_value: float, dtype: Any = None) -> Any:
    """Work like `full`, with the shape of `x` and by default with its dtype."""
    return apply(FILL_LIKE, checked(x), value=fill_value, dtype=np.dtype(dtype or x.dtype))


def zeros_like(x: Any, dtype: Any = None) -> Any:
    return full_like(x, 0, dtype)


def ones_like(x: Any, dtype: Any = None) -> Any:
    return full_like(x, 1, dtype)


def arange(start: float = 0, end: float | None = None, step: float = 1, dtype: Any = None) -> Any:
    """Work like `numpy.arange`, with float32 or int64 as the default dtype."""
    if end is None:
        values = np.arange(0, start, step)
    else:
        values = np.arange(start, end, step)
    if values.dtype == float:
        return to_tensor(values, dtype or "float32")
    return to_tensor(values, dtype or "int64")


def assign(x: Any) -> Any:
    """Return a copy of `x`, through which gradients pass."""
    return apply(ASSIGN, x)


@method()
def clone(x: Any) -> Any:
    """Do the same as `assign`."""
    return assign(x)


def shape(input: Any) -> Any:
    """Return the shape as an int64 vector. In a program, it has the lengths of each run's feed."""
    return apply(SHAPE, input)


def uniform(shape: Any, dtype: Any = None, min: float = 0.0, max: float = 1.0) -> Any:
    """Draw numbers uniformly between `min` and `max`."""
    return _random(shape, dtype, "random", shift=min, scale=max - min)


def rand(shape: Any, dtype: Any = None) -> Any:
    """Draw numbers uniformly between 0 and 1."""
    return uniform(shape, dtype)


def normal(mean: float = 0.0, std: float = 1.0, shape: Any = (), *, dtype: Any = None) -> Any:
    """Draw numbers from a normal distribution."""
    return _random(shape, dtype, "standard_normal", shift=mean, scale=std)


def randn(shape: Any, dtype: Any = None) -> Any:
    """Draw numbers from the standard normal distribution."""
    return normal(shape=shape, dtype=dtype)


def randint(low: int = 0, high: int | None = None, shape: Any = (1,), dtype: Any = None) -> Any:
    """Draw integers from `low` to just under `high`, or with one bound from 0 to just under it."""
    if high is None:
        low, high = 0, low
    dtype = np.dtype(dtype or "int64")
    if dtype.kind not in "iu":
        raise TypeError(f"randint gives integers, not {dtype}")
    if low >= high:
        raise ValueError(f"there is no integer from {low} to just under {high}")
    return apply(RANDOM_INTEGERS, shape=as_shape(shape), dtype=dtype, low=int(low), high=int(high))


def rand_like(x: Any) -> Any:
    """Draw float32 numbers uniformly between 0 and 1, in the shape of `x`."""
    attrs = _UNIT_INTERVAL | {"dtype": np.dtype("float32")}
    if isinstance(x, Variable) and UNKNOWN not in x.shape:
        # RANDOM does not take `x` as an input, so a sharded `x` need not be gathered.
        with static_guard():
            return apply(RANDOM, shape=x._shape, **attrs)
    return apply(RANDOM_LIKE, x, **attrs)


def _random(shape: Any, dtype: Any, kind: str, shift: float, scale: float) -> Any:
    dtype = np.dtype(dtype or "float32")
    if dtype.kind != "f":
        raise TypeError(f"random numbers are floats, not {dtype}")
    return apply(RANDOM, shape=as_shape(shape), dtype=dtype, kind=kind, shift=shift, scale=scale)
