"""Arithmetic and comparisons, which broadcast as in NumPy, and the matrix product."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oarlock.graph import rules
from oarlock.graph.dispatch import apply, checked, constant_for
from oarlock.graph.ops.layout import cast, squeeze, swap_last_axes, unsqueeze
from oarlock.graph.ops.sources import assign
from oarlock.graph.rules import Rule, Shape
from oarlock.graph.table import Ids, Kernel, Op, Positive, define, example
from oarlock.graph.value import Value, method


def sum_to(gradient: Any, shape: Shape, into: Any = None) -> Any:
    """Undo broadcasting: sum a gradient over the axes along which an input was repeated.

    The result may be written to `into`, which saves a bias's gradient a copy.
    """
    if gradient.shape == shape:
        return gradient
    added = gradient.ndim - len(shape)
    new_axes = tuple(range(added))
    if into is not None and gradient.shape[added:] == shape and gradient.dtype == into.dtype:
        return gradient.sum(new_axes, out=into)
    stretched_axes = [
        axis for axis, length in enumerate(shape, start=added) if length != gradient.shape[axis]
    ]
    return gradient.sum((*new_axes, *stretched_axes)).reshape(shape)


def promoted(x: Any, y: Any, needs_floats: bool = False) -> tuple[Any, Any]:
    """Return two operands as values of one dtype. One of them may be a number or an array."""
    if isinstance(x, Value) and isinstance(y, Value) and x.dtype == y.dtype and not needs_floats:
        return x, y
    if isinstance(x, np.generic):
        x = x.item()
    if isinstance(y, np.generic):
        y = y.item()
    # Constants go to the mode and the place of this operand.
    reference = x
    if not isinstance(x, Value):
        reference = checked(y)
    if not isinstance(x, Value | int | float):
        x = constant_for(reference, x)
    if not isinstance(y, Value | int | float):
        y = constant_for(reference, y)
    dtype = _common_dtype(x, y, needs_floats)
    return _with_dtype(x, dtype, reference), _with_dtype(y, dtype, reference)


def _common_dtype(x: Any, y: Any, needs_floats: bool) -> Any:
    """Return the dtype for an op on two values, or on a value and a Python number.

    As in Paddle, a float dtype wins over any integer one, and a Python number adapts to the value:

        float16 and int64 give float16        int32 and 7 give int32
        float16 and 0.5 give float16          int32 and 0.5 give float32
        bool and 7 give int64
    """
    dtypes = [each.dtype for each in (x, y) if isinstance(each, Value)]
    float_dtypes = [dtype for dtype in dtypes if dtype.kind == "f"]
    if float_dtypes:
        return np.result_type(*float_dtypes)
    numbers = [each for each in (x, y) if not isinstance(each, Value)]
    if needs_floats or any(isinstance(number, float) for number in numbers):
        return np.dtype("float32")
    if numbers and dtypes[0].kind == "b":
        dtypes.append(np.dtype(type(numbers[0])))
    return np.result_type(*dtypes)


def _with_dtype(operand: Any, dtype: Any, reference: Any) -> Any:
    if isinstance(operand, Value):
        return cast(operand, dtype)
    return constant_for(reference, operand, dtype)


def _function_for(
    op: Op, operator: str = "", needs_floats: bool = False
) -> Callable[[Any, Any], Any]:
    """Return the function that users call for an op of two operands, and make it a method.

    With the operator "sub", for example, it also becomes `__sub__` and `__rsub__`.
    """

    def function(x: Any, y: Any) -> Any:
        return apply(op, *promoted(x, y, needs_floats))

    def reflected(y: Any, x: Any) -> Any:
        return function(x, y)

    function.__name__ = function.__qualname__ = op.name
    if operator:
        setattr(Value, f"__{operator}__", function)
        if hasattr(int, f"__r{operator}__"):  # Comparisons have no reflected methods.
            setattr(Value, f"__r{operator}__", reflected)
    return method()(function)


def _define_binary(
    name: str, kernel: Kernel, for_x: Kernel, for_y: Kernel, example_x: Any = (4, 3)
) -> Op:
    """Define an op that works element by element on `x` and `y`.

    `for_x` and `for_y` are gradient kernels that may ignore broadcasting. They return arrays of the
    output's shape, which are summed to each input's shape here.
    """

    def x_gradient(xp: Any, grad: Any, out: Any, x: Any, y: Any) -> Any:
        return sum_to(for_x(xp, grad, out, x, y), x.shape)

    def y_gradient(xp: Any, grad: Any, out: Any, x: Any, y: Any, into: Any = None) -> Any:
        return sum_to(for_y(xp, grad, out, x, y), y.shape, into)

    examples = [example(example_x, y_shape) for y_shape in [(4, 3), (2, 1, 3), ()]]
    return define(name, kernel, x_gradient, y_gradient, writes_into=[1], examples=examples)


def _where_larger(grad: Any, a: Any, b: Any) -> Any:
    """Return the gradient where `a` is larger than `b`, half of it at a tie, and else zero."""
    return (grad * (a > b) + grad * (a >= b)) * 0.5


ADD = _define_binary(
    "add",
    lambda xp, x, y: x + y,
    for_x=lambda xp, grad, out, x, y: grad,
    for_y=lambda xp, grad, out, x, y: grad,
)
SUBTRACT = _define_binary(
    "subtract",
    lambda xp, x, y: x - y,
    for_x=lambda xp, grad, out, x, y: grad,
    for_y=lambda xp, grad, out, x, y: -grad,
)
MULTIPLY = _define_binary(
    "multiply",
    lambda xp, x, y: x * y,
    for_x=lambda xp, grad, out, x, y: grad * y,
    for_y=lambda xp, grad, out, x, y: grad * x,
)
DIVIDE = _define_binary(
    "divide",
    lambda xp, x, y: x / y,
    for_x=lambda xp, grad, out, x, y: grad / y,
    for_y=lambda xp, grad, out, x, y: -grad * out / y,
)
POW = _define_binary(
    "pow",
    lambda xp, x, y: x**y,
    # The comparisons avoid 0 ** -1 and log(0), which would turn a gradient of zero into NaN.
    for_x=lambda xp, grad, out, x, y: grad * y * x ** (y - (y != 0)),
    for_y=lambda xp, grad, out, x, y: grad * out * xp.log(x + (x == 0)),
    example_x=Positive((4, 3)),
)
MAXIMUM = _define_binary(
    "maximum",
    lambda xp, x, y: xp.maximum(x, y),
    for_x=lambda xp, grad, out, x, y: _where_larger(grad, x, y),
    for_y=lambda xp, grad, out, x, y: _where_larger(grad, y, x),
)
MINIMUM = _define_binary(
    "minimum",
    lambda xp, x, y: xp.minimum(x, y),
    for_x=lambda xp, grad, out, x, y: _where_larger(grad, y, x),
    for_y=lambda xp, grad, out, x, y: _where_larger(grad, x, y),
)


def _divisor(xp: Any, y: Any) -> Any:
    """Refuse an integer division by zero, for which NumPy would give 0. A GPU does not check."""
    if xp is np and y.dtype.kind != "f" and not y.all():
        raise ZeroDivisionError("integer division by zero")
    return y


REMAINDER = _define_binary(
    "remainder",
    lambda xp, x, y: x % _divisor(xp, y),
    for_x=lambda xp, grad, out, x, y: grad,
    for_y=lambda xp, grad, out, x, y: -grad * (x // y),
)
FLOOR_DIVIDE = define(
    "floor_divide", lambda xp, x, y: x // _divisor(xp, y), examples=[example((4, 3), (3,))]
)

add = _function_for(ADD, "add")
subtract = _function_for(SUBTRACT, "sub")
multiply = _function_for(MULTIPLY, "mul")
divide = _function_for(DIVIDE, "truediv", needs_floats=True)
floor_divide = _function_for(FLOOR_DIVIDE, "floordiv")
remainder = _function_for(REMAINDER, "mod")
pow = _function_for(POW, "pow")
maximum = _function_for(MAXIMUM)
minimum = _function_for(MINIMUM)

# The operators &, | and ~ combine masks.
_BITS = Ids((4, 3), 8)
AND = define("bitwise_and", lambda xp, x, y: x & y, examples=[example(_BITS, _BITS)])
OR = define("bitwise_or", lambda xp, x, y: x | y, examples=[example(_BITS, _BITS)])
NOT = define("bitwise_not", lambda xp, x: ~x, examples=[example(_BITS)])
_function_for(AND, "and")
_function_for(OR, "or")


@method("__invert__")
def bitwise_not(x: Any) -> Any:
    return apply(NOT, x)


def add_n(inputs: Sequence[Any]) -> Any:
    """Add up one or more values of one shape."""
    if isinstance(inputs, Value):
        inputs = [inputs]
    if len({checked(each)._shape for each in inputs}) != 1:
        raise ValueError("add_n needs one or more tensors, all of one shape")
    return functools.reduce(add, inputs[1:], assign(inputs[0]))


def _comparison(name: str, operator: str) -> Callable[[Any, Any], Any]:
    """Define the op for one of Python's comparisons, such as "lt", and return its function."""

    def kernel(xp: Any, x: Any, y: Any) -> Any:
        return getattr(x, f"__{operator}__")(y)

    op = define(name, kernel, dtype=lambda *_: bool, examples=[example((4, 3), (3,))])
    return _function_for(op, operator)


equal = _comparison("equal", "eq")
not_equal = _comparison("not_equal", "ne")
less_than = _comparison("less_than", "lt")
less_equal = _comparison("less_equal", "le")
greater_than = _comparison("greater_than", "gt")
greater_equal = _comparison("greater_equal", "ge")


@method()
def __eq__(x: Any, y: Any) -> Any:
    """Compare element by element, but accept None, so that `x in [None, x]` works."""
    if y is None:
        return False
    return equal(x, y)


SCALE = define(
    "scale",
    lambda xp, x, *, scale: x * scale,
    lambda xp, grad, out, x, *, scale: grad * scale,
    examples=[example((4, 3), scale=-0.5)],
)


@method("__neg__")
def neg(x: Any) -> Any:
    return apply(SCALE, x, scale=-1)


@method()
def scale(x: Any, scale: float = 1.0, bias: float = 0.0, bias_after_scale: bool = True) -> Any:
    """Return `x * scale + bias`, or else `(x + bias) * scale`, in the dtype of `x`."""
    if checked(x).dtype.kind != "f":
        if scale != int(scale) or bias != int(bias):
            raise TypeError(f"{x.dtype} cannot be scaled by a fraction; cast it to a float first")
        scale, bias = int(scale), int(bias)
    if bias_after_scale:
        return x * scale + bias
    return (x + bias) * scale


def _matmul_rule(x: Shape, y: Shape) -> Rule:
    """Return (..., m, k), (..., k, n) -> (..., m, n), where the leading axes broadcast."""
    batch = rules.broadcasting(x[:-2], y[:-2])
    x_batch, y_batch = batch.inputs
    return Rule(
        inputs=((*x_batch, "m", "k"), (*y_batch, "k", "n")),
        output=(*batch.output, "m", "n"),
        summed=["k"],
    )


def _as_matrix(x: Any) -> Any:
    """Merge all axes but the last into one."""
    if x.ndim == 2:
        return x
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _matmul(xp: Any, x: Any, y: Any) -> Any:
    if x.ndim > 2 and y.ndim == 2:
        # One large product is much quicker than many small ones.
        return (_as_matrix(x) @ y).reshape(*x.shape[:-1], y.shape[1])
    return x @ y


def _matmul_x_gradient(xp: Any, grad: Any, out: Any, x: Any, y: Any) -> Any:
    return sum_to(_matmul(xp, grad, y.swapaxes(-1, -2)), x.shape)


def _matmul_y_gradient(xp: Any, grad: Any, out: Any, x: Any, y: Any, into: Any = None) -> Any:
    if y.ndim == 2:
        return xp.matmul(_as_matrix(x).T, _as_matrix(grad), out=into)
    return sum_to(x.swapaxes(-1, -2) @ grad, y.shape)


MATMUL = define(
    "matmul",
    _matmul,
    _matmul_x_gradient,
    _matmul_y_gradient,
    rule=_matmul_rule,
    writes_into=[1],
    examples=[example((4, 3), (3, 5)), example((2, 4, 3), (3, 2)), example((1, 2, 3), (3, 3, 2))],
)


@method("__matmul__")
def matmul(x: Any, y: Any, transpose_x: bool = False, transpose_y: bool = False) -> Any:
    """Return the matrix product over the last two axes. Vectors are treated as in NumPy."""
    x, y = promoted(x, y)
    if y.ndim == 1:
        return squeeze(matmul(x, unsqueeze(y, 1), transpose_x=transpose_x), -1)
    if x.ndim == 1:
        return squeeze(matmul(unsqueeze(x, 0), y, transpose_y=transpose_y), -2)
    if transpose_x:
        x = swap_last_axes(x)
    if transpose_y:
        y = swap_last_axes(y)
    return apply(MATMUL, x, y)


@method()
def bmm(x: Any, y: Any) -> Any:
    """Return the products of two batches of matrices."""
    if checked(x).ndim != 3 or checked(y).ndim != 3:
        raise ValueError(f"bmm needs three axes in each, not {x.shape} and {y.shape}; use matmul")
    return matmul(x, y)
