"""Ops that remove axes."""

import math
from collections.abc import Sequence
from typing import Any

from oarlock.graph import rules
from oarlock.graph.dispatch import apply, as_shape, checked
from oarlock.graph.ops.arithmetic import SCALE, divide
from oarlock.graph.ops.layout import axis_of, cast, flatten
from oarlock.graph.ops.unary import as_float
from oarlock.graph.program import Variable
from oarlock.graph.rules import UNKNOWN, Rule, Shape
from oarlock.graph.table import Example, define, example
from oarlock.graph.value import method

Axes = int | Sequence[int] | None


def axes_of(x: Any, axis: Axes) -> tuple[int, ...]:
    chosen = as_shape(() if axis is None else axis) or range(checked(x).ndim)
    return tuple(sorted({axis_of(each, x.ndim) for each in chosen}))


def _spread(reduced: Any, x: Any, axis: Shape) -> Any:
    """With the lost axes put back, so that it broadcasts against `x`."""
    return reduced.reshape([1 if each in axis else n for each, n in enumerate(x.shape)])


def _examples(**attrs: Any) -> list[Example]:
    choices = ((1,), False), ((0, 2), True), ((0, 1, 2), False)
    return [example((3, 4, 2), axis=axis, keepdim=keep, **attrs) for axis, keep in choices]


def _sum_gradient(xp: Any, g: Any, y: Any, x: Any, *, axis: Shape, keepdim: bool) -> Any:
    result = xp.empty_like(x, xp.result_type(x.dtype, g.dtype))
    result[...] = _spread(g, x, axis)
    return result


SUM = define(
    "sum",
    lambda xp, x, *, axis, keepdim: x.sum(axis, keepdims=keepdim),
    _sum_gradient,
    rule=rules.summing,
    examples=_examples(),
)
COUNT = define(
    "count",
    lambda xp, x, *, axis: xp.full((), math.prod(x.shape[each] for each in axis), x.dtype),
    rule=lambda x, *, axis: Rule(
        (dims := rules.factors(len(x)),), (), summed=[dims[each] for each in axis]
    ),
    examples=[example((3, 4, 2), axis=(0, 2))],
)


def _extreme_gradient(xp: Any, g: Any, y: Any, x: Any, *, axis: Shape, keepdim: bool) -> Any:
    winners = (x == _spread(y, x, axis)).astype(x.dtype)
    return _spread(g, x, axis) * winners / winners.sum(axis, keepdims=True)


MAX, MIN = (
    define(
        name,
        lambda xp, x, *, axis, keepdim, name=name: getattr(x, name)(axis, keepdims=keepdim),
        _extreme_gradient,
        rule=rules.reducing,
        examples=_examples(),
    )
    for name in ("max", "min")
)
ARGMAX = define(
    "arg_max",
    lambda xp, x, *, axis, keepdim: x.argmax(axis[0], keepdims=keepdim).astype("int64"),
    rule=rules.reducing,
    dtype=lambda *_, **__: "int64",
    examples=_examples()[:1],
)


def _p_norm(xp: Any, x: Any, *, p: float, axis: Shape, keepdim: bool, as_vector: bool) -> Any:
    if p == math.inf:
        result = xp.abs(x).max(axis, keepdims=keepdim)
    else:
        result = (xp.abs(x) ** p).sum(axis, keepdims=keepdim) ** (1 / p)
    return result.reshape(1) if as_vector else result


def _p_norm_gradient(xp: Any, g: Any, y: Any, x: Any, *, p: float, axis: Shape, **_: Any) -> Any:
    g, y, size = _spread(g, x, axis), _spread(y, x, axis), xp.abs(x)
    if p == math.inf:
        return g * xp.sign(x) * (size == y)
    return g * xp.sign(x) * ((size + (x == 0)) / (y + (y == 0))) ** (p - 1)


def _p_norm_rule(x: Shape, *, as_vector: bool, **attrs: Any) -> Rule:
    rule = rules.reducing(x, **attrs)
    return rule._replace(output=(1,)) if as_vector else rule


P_NORM = define(
    "p_norm",
    _p_norm,
    _p_norm_gradient,
    rule=_p_norm_rule,
    examples=[
        *_examples(p=2.0, as_vector=False),
        example((4, 3), axis=(0, 1), keepdim=False, p=3.0, as_vector=True),
        example((4, 3), axis=(0,), keepdim=False, p=math.inf, as_vector=False),
    ],
)


@method()
def sum(x: Any, axis: Axes = None, dtype: Any = None, keepdim: bool = False) -> Any:
    x = cast(x, dtype or (x.dtype if checked(x).dtype.kind == "f" else "int64"))
    return cast(apply(SUM, x, axis=axes_of(x, axis), keepdim=keepdim), x.dtype)


@method()
def mean(x: Any, axis: Axes = None, keepdim: bool = False) -> Any:
    """A sum and a division, because only the sum can be done in parts."""
    if (x := as_float(x)).dtype == "float16":  # whose sum would overflow
        return cast(mean(cast(x, "float32"), axis, keepdim), x.dtype)
    axes = axes_of(x, axis)
    total, lengths = apply(SUM, x, axis=axes, keepdim=keepdim), [x._shape[each] for each in axes]
    if UNKNOWN in lengths:
        return divide(total, apply(COUNT, x, axis=axes))
    return apply(SCALE, total, scale=1 / (math.prod(lengths) or math.nan))


@method()
def max(x: Any, axis: Axes = None, keepdim: bool = False) -> Any:
    return apply(MAX, x, axis=axes_of(x, axis), keepdim=keepdim)


@method()
def min(x: Any, axis: Axes = None, keepdim: bool = False) -> Any:
    return apply(MIN, x, axis=axes_of(x, axis), keepdim=keepdim)


@method()
def argmax(x: Any, axis: int | None = None, keepdim: bool = False) -> Any:
    if axis is None:
        return argmax(flatten(x), 0).reshape([1] * x.ndim * keepdim)
    return apply(ARGMAX, x, axis=axes_of(x, axis), keepdim=keepdim)


@method()
def norm(x: Any, p: float | str | None = None, axis: Axes = None, keepdim: bool = False) -> Any:
    """The vector norm. Over all axes, in a program, it has the shape [1]."""
    order = 2.0 if p in (None, "fro") else p
    if isinstance(order, str) or order is None or not order > 0:
        raise ValueError(f"p must be a positive number, inf or 'fro', not {p!r}")
    axes = axes_of(x := as_float(x), axis)
    if axis is not None and len(axes) > 1 and p not in (None, "fro"):
        raise ValueError("oarlock has no matrix norms but 'fro'; flatten those axes first")
    as_vector = isinstance(x, Variable) and axis is None and not keepdim
    return apply(P_NORM, x, p=float(order), axis=axes, keepdim=keepdim, as_vector=as_vector)
