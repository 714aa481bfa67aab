"""Ops that make a value out of nothing."""

from typing import Any

import numpy as np

from oarlock.graph import randomness, rules
from oarlock.graph.dispatch import FILL, apply, as_shape, checked, to_tensor
from oarlock.graph.program import Variable, static_guard
from oarlock.graph.rules import UNKNOWN, Rule, Shape
from oarlock.graph.table import define, example, given_dtype


def _draw(xp: Any, *, shape: Shape, dtype: Any, kind: str, shift: float, scale: float) -> Any:
    draw = getattr(randomness.generator(), kind)
    values = np.asarray(draw(shape, "f8" if dtype == "float64" else "f4"))
    values *= scale
    values += shift
    return xp.asarray(values.astype(dtype, copy=False))


_UNIT = {"dtype": "float64", "kind": "random", "shift": 0.0, "scale": 1.0}
RANDOM = define(
    "random",
    _draw,
    rule=rules.source,
    dtype=given_dtype,
    random=True,
    examples=[example(shape=(4, 3), **_UNIT)],
)
RANDOM_LIKE = define(
    "random_like",
    lambda xp, x, **attrs: _draw(xp, shape=x.shape, **attrs),
    rule=lambda x, **_: Rule((x,), x),  # parts would not draw what the whole does
    dtype=given_dtype,
    random=True,
    examples=[example((4, 3), **_UNIT)],
)
FILL_LIKE = define(
    "fill_any_like",
    lambda xp, x, *, value, dtype: xp.full(x.shape, value, dtype),
    dtype=given_dtype,
    examples=[example((4, 3), value=2, dtype="float64")],
)
ASSIGN = define("assign", lambda xp, x: x.copy(), lambda xp, dy, *_: dy, examples=[example((3, 2))])


def full(shape: Any, fill_value: float, dtype: Any = None) -> Any:
    dtype = np.dtype(dtype or (bool if isinstance(fill_value, bool) else "float32"))
    return apply(FILL, shape=as_shape(shape), value=fill_value, dtype=dtype)


def zeros(shape: Any, dtype: Any = None) -> Any:
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any = None) -> Any:
    return full(shape, 1, dtype)


def full_like(x: Any, fill_value: float, dtype: Any = None) -> Any:
    return apply(FILL_LIKE, checked(x), value=fill_value, dtype=np.dtype(dtype or x.dtype))


def zeros_like(x: Any, dtype: Any = None) -> Any:
    return full_like(x, 0, dtype)


def ones_like(x: Any, dtype: Any = None) -> Any:
    return full_like(x, 1, dtype)


def arange(start: float = 0, end: float | None = None, step: float = 1, dtype: Any = None) -> Any:
    start, end = (0, start) if end is None else (start, end)
    values = np.arange(start, end, step)
    return to_tensor(values, dtype or ("float32" if values.dtype == float else "int64"))


def assign(x: Any) -> Any:
    """A copy."""
    return apply(ASSIGN, x)


def uniform(shape: Any, dtype: Any = None, min: float = 0.0, max: float = 1.0) -> Any:
    return _random(shape, dtype, "random", min, max - min)


def rand(shape: Any, dtype: Any = None) -> Any:
    return uniform(shape, dtype)


def normal(mean: float = 0.0, std: float = 1.0, shape: Any = (), *, dtype: Any = None) -> Any:
    return _random(shape, dtype, "standard_normal", mean, std)


def randn(shape: Any, dtype: Any = None) -> Any:
    return normal(shape=shape, dtype=dtype)


def rand_like(x: Any) -> Any:
    attrs = _UNIT | {"dtype": np.dtype("float32")}
    if isinstance(x, Variable) and UNKNOWN not in x.shape:  # a sharded `x` need not be gathered
        with static_guard():
            return apply(RANDOM, shape=x._shape, **attrs)
    return apply(RANDOM_LIKE, x, **attrs)


def _random(shape: Any, dtype: Any, kind: str, shift: float, scale: float) -> Any:
    dtype = np.dtype(dtype or "float32")
    if dtype.kind != "f":
        raise TypeError(f"random numbers are floats, not {dtype}")
    return apply(RANDOM, shape=as_shape(shape), dtype=dtype, kind=kind, shift=shift, scale=scale)
