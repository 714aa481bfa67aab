"""Arithmetic and comparisons, which broadcast, and matmul."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.graph import rules
from oarlock.graph.dispatch import apply, beside, checked
from oarlock.graph.ops.layout import cast, squeeze, swap_last_axes, unsqueeze
from oarlock.graph.rules import Rule, Shape
from oarlock.graph.table import Kernel, Op, Positive, define, example
from oarlock.graph.value import Value, method


def sum_to(gradient: Any, shape: Shape, into: Any = None) -> Any:
    """Undoes broadcasting. The result may be `into`, which saves a bias's gradient a copy."""
    if gradient.shape == shape:
        return gradient
    added = gradient.ndim - len(shape)
    if into is not None and gradient.shape[added:] == shape and gradient.dtype == into.dtype:
        return gradient.sum(tuple(range(added)), out=into)
    stretched = (added + axis for axis, n in enumerate(shape) if n != gradient.shape[added + axis])
    return gradient.sum((*range(added), *stretched)).reshape(shape)


def _alike(x: Any, y: Any, floats: bool = False) -> tuple[Any, Any]:
    """Two values of one dtype. As in Paddle, a float's wins, and a Python number has none."""
    if isinstance(x, Value) and isinstance(y, Value) and x.dtype == y.dtype and not floats:
        return x, y
    x, y = (each.item() if isinstance(each, np.generic) else each for each in (x, y))
    model = x if isinstance(x, Value) else checked(y)
    pair = [
        each if isinstance(each, Value | int | float) else beside(model, each) for each in (x, y)
    ]
    dtypes = [each.dtype for each in pair if isinstance(each, Value)]
    if real := [dtype for dtype in dtypes if dtype.kind == "f"]:
        dtypes = real
    elif floats or any(isinstance(each, float) for each in pair):
        dtypes = [np.dtype("float32")]
    elif len(dtypes) == 1 and dtypes[0].kind == "b":
        dtypes.append(np.dtype(type(x if model is y else y)))
    dtype = np.result_type(*dtypes)
    x, y = (cast(v, dtype) if isinstance(v, Value) else beside(model, v, dtype) for v in pair)
    return x, y


def _function(op: Op, operator: str = "", floats: bool = False) -> Callable[[Any, Any], Any]:
    def function(x: Any, y: Any) -> Any:
        return apply(op, *_alike(x, y, floats))

    function.__name__ = function.__qualname__ = op.name
    if operator and op.gradients:
        setattr(Value, f"__r{operator}__", lambda y, x: function(x, y))
    return method(*[f"__{operator}__"] * bool(operator))(function)


def _if_ahead(g: Any, a: Any, b: Any) -> Any:
    """Half of it at a tie."""
    return (g * (a > b) + g * (a >= b)) * 0.5


def _binary(name: str, kernel: Kernel, dx: Kernel, dy: Kernel, x: Any = (4, 3)) -> Op:
    return define(
        name,
        kernel,
        lambda xp, g, out, x, y: sum_to(dx(xp, g, out, x, y), x.shape),
        lambda xp, g, out, x, y, into=None: sum_to(dy(xp, g, out, x, y), y.shape, into),
        writes_into=[1],
        examples=[example(x, (4, 3)), example(x, (2, 1, 3)), example(x, ())],
    )


ADD = _binary("add", lambda xp, x, y: x + y, lambda xp, g, *_: g, lambda xp, g, *_: g)
add = _function(ADD, "add")
subtract = _function(
    _binary("subtract", lambda xp, x, y: x - y, lambda xp, g, *_: g, lambda xp, g, *_: -g), "sub"
)
multiply = _function(
    _binary(
        "multiply",
        lambda xp, x, y: x * y,
        lambda xp, g, out, x, y: g * y,
        lambda xp, g, out, x, y: g * x,
    ),
    "mul",
)
divide = _function(
    _binary(
        "divide",
        lambda xp, x, y: x / y,
        lambda xp, g, out, x, y: g / y,
        lambda xp, g, out, x, y: -g * out / y,
    ),
    "truediv",
    floats=True,
)
pow = _function(
    _binary(
        "pow",
        lambda xp, x, y: x**y,
        lambda xp, g, out, x, y: g * y * x ** (y - (y != 0)),
        lambda xp, g, out, x, y: g * out * xp.log(x + (x == 0)),
        x=Positive((4, 3)),
    ),
    "pow",
)
maximum = _function(
    _binary(
        "maximum",
        lambda xp, x, y: xp.maximum(x, y),
        lambda xp, g, out, x, y: _if_ahead(g, x, y),
        lambda xp, g, out, x, y: _if_ahead(g, y, x),
    )
)
minimum = _function(
    _binary(
        "minimum",
        lambda xp, x, y: xp.minimum(x, y),
        lambda xp, g, out, x, y: _if_ahead(g, y, x),
        lambda xp, g, out, x, y: _if_ahead(g, x, y),
    )
)


def _comparison(name: str, operator: str) -> Callable[[Any, Any], Any]:
    def kernel(xp: Any, x: Any, y: Any) -> Any:
        return getattr(x, f"__{operator}__")(y)

    op = define(name, kernel, dtype=lambda *_: bool, examples=[example((4, 3), (3,))])
    return _function(op, operator)


equal = _comparison("equal", "eq")
not_equal = _comparison("not_equal", "ne")
less_than = _comparison("less_than", "lt")
less_equal = _comparison("less_equal", "le")
greater_than = _comparison("greater_than", "gt")
greater_equal = _comparison("greater_equal", "ge")
# So that a tensor can be looked for in a list that also holds None.
Value.__eq__ = lambda x, y: y is not None and equal(x, y)  # type: ignore[method-assign]

SCALE = define(
    "scale",
    lambda xp, x, *, scale: x * scale,
    lambda xp, g, out, x, *, scale: g * scale,
    examples=[example((4, 3), scale=-0.5)],
)


@method("__neg__")
def neg(x: Any) -> Any:
    return apply(SCALE, x, scale=-1)


def _matmul_rule(x: Shape, y: Shape) -> Rule:
    (left, right), batch, _, _ = rules.broadcasting(x[:-2], y[:-2])
    return Rule(((*left, "m", "k"), (*right, "k", "n")), (*batch, "m", "n"), summed=["k"])


def _rows(x: Any) -> Any:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _matmul(xp: Any, x: Any, y: Any) -> Any:
    if x.ndim > 2 and y.ndim == 2:  # one large product is much quicker than many small ones
        return (_rows(x) @ y).reshape(*x.shape[:-1], y.shape[1])
    return x @ y


def _matmul_dy(xp: Any, g: Any, out: Any, x: Any, y: Any, into: Any = None) -> Any:
    if y.ndim == 2:
        return xp.matmul(_rows(x).T, _rows(g), out=into)
    return sum_to(x.swapaxes(-1, -2) @ g, y.shape)


MATMUL = define(
    "matmul",
    _matmul,
    lambda xp, g, out, x, y: sum_to(_matmul(xp, g, y.swapaxes(-1, -2)), x.shape),
    _matmul_dy,
    rule=_matmul_rule,
    writes_into=[1],
    examples=[example((4, 3), (3, 5)), example((2, 4, 3), (3, 2)), example((1, 2, 3), (3, 3, 2))],
)


@method("__matmul__")
def matmul(x: Any, y: Any, transpose_x: bool = False, transpose_y: bool = False) -> Any:
    x, y = _alike(x, y)
    if y.ndim == 1:
        return squeeze(matmul(x, unsqueeze(y, 1), transpose_x), -1)
    if x.ndim == 1:
        return squeeze(matmul(unsqueeze(x, 0), y, False, transpose_y), -2)
    x, y = swap_last_axes(x) if transpose_x else x, swap_last_axes(y) if transpose_y else y
    return apply(MATMUL, x, y)
