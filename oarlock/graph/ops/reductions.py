"""Reductions, which are the ops that remove axes: sums, means, extremes and norms."""

import math
from typing import Any

from oarlock.graph import rules
from oarlock.graph.dispatch import apply, checked
from oarlock.graph.ops.arithmetic import SCALE, divide, promoted
from oarlock.graph.ops.layout import Axes, axes_of, cast, flatten
from oarlock.graph.ops.unary import as_float
from oarlock.graph.program import Variable
from oarlock.graph.rules import UNKNOWN, Rule, Shape
from oarlock.graph.table import Example, define, example
from oarlock.graph.value import method


def _with_axes_kept(reduced: Any, x: Any, axis: Shape) -> Any:
    """Put the reduced axes back with length 1, so that the array broadcasts against `x`."""
    shape = list(x.shape)
    for each in axis:
        shape[each] = 1
    return reduced.reshape(shape)


def _examples(**attrs: Any) -> list[Example]:
    return [
        example((3, 4, 2), axis=(1,), keepdim=False, **attrs),
        example((3, 4, 2), axis=(0, 2), keepdim=True, **attrs),
        example((3, 4, 2), axis=(0, 1, 2), keepdim=False, **attrs),
    ]


def _sum_gradient(xp: Any, grad: Any, out: Any, x: Any, *, axis: Shape, keepdim: bool) -> Any:
    result = xp.empty_like(x, xp.result_type(x.dtype, grad.dtype))
    result[...] = _with_axes_kept(grad, x, axis)
    return result


SUM = define(
    "sum",
    lambda xp, x, *, axis, keepdim: x.sum(axis, keepdims=keepdim),
    _sum_gradient,
    rule=rules.summing,
    examples=_examples(),
)


@method()
def sum(x: Any, axis: Axes = None, dtype: Any = None, keepdim: bool = False) -> Any:
    """Add up the elements along some axes, by default all. Integers and bools give int64."""
    if dtype:
        x = cast(x, dtype)
    elif checked(x).dtype.kind != "f":
        x = cast(x, "int64")
    total = apply(SUM, x, axis=axes_of(x, axis), keepdim=keepdim)
    return cast(total, x.dtype)  # NumPy widens the sum of small integers.


def _count(xp: Any, x: Any, *, axis: Shape) -> Any:
    return xp.full((), math.prod(x.shape[each] for each in axis), x.dtype)


def _count_rule(x: Shape, *, axis: Shape) -> Rule:
    dims = rules.factors(len(x))
    return Rule((dims,), (), summed=[dims[each] for each in axis])


# This op counts the elements along some axes, for a mean over lengths that only the feed decides.
COUNT = define("count", _count, rule=_count_rule, examples=[example((3, 4, 2), axis=(0, 2))])


@method()
def mean(x: Any, axis: Axes = None, keepdim: bool = False) -> Any:
    """Average the elements along some axes, by default all."""
    x = as_float(x)
    if x.dtype == "float16":  # The sum would overflow in float16.
        return cast(mean(cast(x, "float32"), axis, keepdim), x.dtype)
    # A mean is a sum and then a division, because only the sum can be done on each rank's part.
    axes = axes_of(x, axis)
    total = apply(SUM, x, axis=axes, keepdim=keepdim)
    lengths = [x._shape[each] for each in axes]
    if UNKNOWN in lengths:
        return divide(total, apply(COUNT, x, axis=axes))
    count = math.prod(lengths)
    if count == 0:
        return apply(SCALE, total, scale=math.nan)
    return apply(SCALE, total, scale=1 / count)


def _extreme_gradient(xp: Any, grad: Any, out: Any, x: Any, *, axis: Shape, keepdim: bool) -> Any:
    """Share the gradient equally among the elements that equal the maximum or the minimum."""
    is_extreme = (x == _with_axes_kept(out, x, axis)).astype(x.dtype)
    return _with_axes_kept(grad, x, axis) * is_extreme / is_extreme.sum(axis, keepdims=True)


MAX = define(
    "max",
    lambda xp, x, *, axis, keepdim: x.max(axis, keepdims=keepdim),
    _extreme_gradient,
    rule=rules.reducing,
    examples=_examples(),
)
MIN = define(
    "min",
    lambda xp, x, *, axis, keepdim: x.min(axis, keepdims=keepdim),
    _extreme_gradient,
    rule=rules.reducing,
    examples=_examples(),
)
ARGMAX = define(
    "arg_max",
    lambda xp, x, *, axis, keepdim: x.argmax(axis[0], keepdims=keepdim).astype("int64"),
    rule=rules.reducing,
    dtype=lambda *_, **__: "int64",
    examples=[example((3, 4, 2), axis=(1,), keepdim=False)],
)


@method()
def max(x: Any, axis: Axes = None, keepdim: bool = False) -> Any:
    """Return the largest elements along some axes, by default all."""
    return apply(MAX, x, axis=axes_of(x, axis), keepdim=keepdim)


@method()
def min(x: Any, axis: Axes = None, keepdim: bool = False) -> Any:
    """Return the smallest elements along some axes, by default all."""
    return apply(MIN, x, axis=axes_of(x, axis), keepdim=keepdim)


@method()
def argmax(x: Any, axis: int | None = None, keepdim: bool = False) -> Any:
    """Return the position of the largest element along an axis, by default in the flattened `x`."""
    if axis is not None:
        return apply(ARGMAX, x, axis=axes_of(x, axis), keepdim=keepdim)
    position = argmax(flatten(x), 0)
    if keepdim:
        return position.reshape([1] * x.ndim)
    return position.reshape([])


def _p_norm(xp: Any, x: Any, *, p: float, axis: Shape, keepdim: bool, as_vector: bool) -> Any:
    if p == math.inf:
        result = xp.abs(x).max(axis, keepdims=keepdim)
    else:
        result = (xp.abs(x) ** p).sum(axis, keepdims=keepdim) ** (1 / p)
    if as_vector:
        return result.reshape(1)
    return result


def _p_norm_gradient(
    xp: Any, grad: Any, out: Any, x: Any, *, p: float, axis: Shape, **_: Any
) -> Any:
    grad = _with_axes_kept(grad, x, axis)
    out = _with_axes_kept(out, x, axis)
    magnitude = xp.abs(x)
    if p == math.inf:
        return grad * xp.sign(x) * (magnitude == out)
    # Zeros are replaced by ones to avoid a division by zero. Their sign makes their gradient zero.
    ratio = (magnitude + (x == 0)) / (out + (out == 0))
    return grad * xp.sign(x) * ratio ** (p - 1)


def _p_norm_rule(x: Shape, *, as_vector: bool, **attrs: Any) -> Rule:
    rule = rules.reducing(x, **attrs)
    if as_vector:
        return rule._replace(output=(1,))
    return rule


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
def norm(x: Any, p: float | str | None = None, axis: Axes = None, keepdim: bool = False) -> Any:
    """Return the vector norm along some axes, by default the Euclidean norm of all elements.

    In a program, the norm of all elements has the shape [1] instead of [].
    """
    is_frobenius = p in (None, "fro")
    if p is None or p == "fro":
        p = 2.0
    if isinstance(p, str) or not p > 0:
        raise ValueError(f"p must be a positive number, inf or 'fro', not {p!r}")
    x = as_float(x)
    axes = axes_of(x, axis)
    if axis is not None and len(axes) > 1 and not is_frobenius:
        raise ValueError("oarlock has no matrix norms but 'fro'; flatten those axes first")
    as_vector = isinstance(x, Variable) and axis is None and not keepdim
    return apply(P_NORM, x, p=float(p), axis=axes, keepdim=keepdim, as_vector=as_vector)


IS_CLOSE = define(
    "isclose",
    lambda xp, x, y, **tolerances: xp.isclose(x, y, **tolerances),
    dtype=lambda *_, **__: bool,
    examples=[example((4, 3), (3,), rtol=0.5, atol=0.3, equal_nan=False)],
)


@method()
def allclose(
    x: Any, y: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Any:
    """Return one bool, which says whether `abs(x - y) <= atol + rtol * abs(y)` everywhere."""
    is_close = apply(IS_CLOSE, *promoted(x, y), rtol=rtol, atol=atol, equal_nan=equal_nan)
    return sum(~is_close) == 0
