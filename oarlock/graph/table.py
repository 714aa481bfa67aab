"""The op table, which has one record for each op. The records themselves are in ops/.

A record says how to compute an op, how to differentiate it, and how its dimensions relate. Eager
mode, static programs and sharding are all derived from that. This is a complete op:

    SCALE = define(
        "scale",
        lambda xp, x, *, scale: x * scale,                 # the kernel
        lambda xp, grad, out, x, *, scale: grad * scale,   # the gradient of the first input
        rule=rules.broadcasting,                           # the default: element by element
        examples=[example((4, 3), scale=-0.5)],            # what the tests run it on
    )

`dispatch.apply(SCALE, x, scale=2)` then computes it for a tensor, or appends it to a program for a
variable. Here `x` is an *input*, and `scale` is an *attribute*: a plain value that is fixed when
the op is applied, and has no gradient.

Kernels work on bare arrays, and these names mean the same in all of them:

    xp      the array library, which is NumPy or CuPy
    out     the op's output
    grad    the gradient of the loss with respect to that output
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from oarlock.graph import rules
from oarlock.graph.rules import Rule, Shape

Kernel = Callable[..., Any]


class Ids(NamedTuple):
    """In an example, this stands for an array of integers from 0 to just under `below`."""

    shape: Shape
    below: int


class Positive(NamedTuple):
    """In an example, this stands for an array of positive floats."""

    shape: Shape


class Fraction(NamedTuple):
    """In an example, this stands for an array of floats between 0 and 1."""

    shape: Shape


class Example(NamedTuple):
    """An example describes arguments for an op. A bare shape stands for floats of either sign.

    The tests run every example against finite differences, in programs, under sharding and on GPUs.
    """

    inputs: tuple[Shape | Ids | Positive | Fraction, ...]
    attrs: dict[str, Any]


def example(*inputs: Shape | Ids | Positive | Fraction, **attrs: Any) -> Example:
    return Example(inputs, attrs)


@dataclass(frozen=True, eq=False)
class Op:
    """The record of one op. No kernel may change its inputs, unless the op is `in_place`."""

    name: str
    # `kernel(xp, *inputs, **attrs)` returns the output.
    kernel: Kernel
    # There is one of these for each input, or None for an input that has no gradient, which may be
    # left out at the end.
    # `gradient(xp, grad, out, *inputs, **attrs)` returns that input's gradient.
    gradients: Sequence[Kernel | None] = ()
    # `rule(*input_shapes, **attrs)` says how the dimensions relate.
    rule: Callable[..., Rule] = rules.broadcasting
    examples: Sequence[Example] = ()
    # `dtype(*input_dtypes, **attrs)` returns the output's dtype. The default is the first input's.
    dtype: Callable[..., Any] | None = None
    # A variadic op takes any number of inputs. It has one gradient kernel for all of them, which
    # is called as `gradient(xp, index, grad, out, *inputs, **attrs)`.
    variadic: bool = False
    # The gradient kernels of the inputs with these indices take a keyword `into`. It is an array
    # that they may fill and return, which saves a parameter's gradient a copy.
    writes_into: Collection[int] = ()
    # The gradient kernels of these inputs take a keyword `total`: None, or a contiguous array
    # with the input's gradient so far, which they add to and return. So many lookups in one large
    # table need only one array of the table's size.
    adds_to_total: Collection[int] = ()
    # A view only rearranges or selects its one input's elements, and may share their memory.
    view: bool = False
    # A random op draws from the generator in randomness.py.
    random: bool = False
    # The output of an in-place op is the new value of its first input.
    in_place: bool = False
    # Only an op with this flag may be given sparse tables, which are not arrays.
    takes_tables: bool = False
    # These attributes replace the given ones in `program.clone(for_test=True)`.
    when_testing: Mapping[str, Any] = field(default_factory=dict)

    def gradient(self, index: int) -> Kernel | None:
        """Return the gradient kernel of input number `index`, or None if it has no gradient."""
        if self.variadic:
            return partial(_call_with_index, self.gradients[0], index)
        if index < len(self.gradients):
            return self.gradients[index]
        return None

    def shape(self, shapes: Sequence[Shape], attrs: Mapping[str, Any]) -> Shape:
        """Return the output's shape, or raise ValueError if the op cannot take these shapes."""
        try:
            return self.rule(*shapes, **attrs).shape(shapes)
        except ValueError as error:
            listed = " and ".join(str(list(shape)) for shape in shapes)
            raise ValueError(f"{self.name} cannot take the shapes {listed}: {error}") from None

    def output_dtype(self, dtypes: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        if self.dtype:
            return self.dtype(*dtypes, **attrs)
        return dtypes[0]

    def of_gradient(self, index: int) -> "Op":
        """Return the op with which a program computes the gradient of input number `index`.

        That op's inputs are the output's gradient, the output, and then this op's inputs.
        """
        kernel = self.gradient(index)
        assert kernel

        def rule(_grad: Shape, _out: Shape, *shapes: Shape, **attrs: Any) -> Rule:
            return self.rule(*shapes, **attrs).of_gradient(index)

        def dtype(_grad: Any, _out: Any, *dtypes: Any, **attrs: Any) -> Any:
            return dtypes[index]

        name = f"{self.name}_grad"
        return Op(name, kernel, rule=rule, dtype=dtype, takes_tables=self.takes_tables)


def _call_with_index(gradient: Any, index: int, xp: Any, *arrays: Any, **attrs: Any) -> Any:
    return gradient(xp, index, *arrays, **attrs)


OPS: dict[str, Op] = {}


def define(name: str, kernel: Kernel, *gradients: Kernel | None, **fields: Any) -> Op:
    """Make an op and list it in OPS, from which the tests take every op's examples."""
    OPS[name] = Op(name, kernel, gradients, **fields)
    return OPS[name]


def given_dtype(*_: object, dtype: Any, **__: object) -> Any:
    """Serve as `Op.dtype` for an op that has its output's dtype as an attribute."""
    return dtype
