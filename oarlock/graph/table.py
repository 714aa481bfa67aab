"""The op table. The records are in ops/."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from oarlock.graph import rules
from oarlock.graph.rules import Rule, Shape

Kernel = Callable[..., Any]


class Ids(NamedTuple):
    """In an example, integers below a limit."""

    shape: Shape
    below: int


class Positive(NamedTuple):
    shape: Shape


class Example(NamedTuple):
    """The tests try each op on its examples. A bare shape stands for floats of either sign."""

    inputs: tuple[Shape | Ids | Positive, ...]
    attrs: dict[str, Any]


def example(*inputs: Shape | Ids | Positive, **attrs: Any) -> Example:
    return Example(inputs, attrs)


@dataclass(frozen=True, eq=False)
class Op:
    """Kernels get the array library first, NumPy or CuPy, and the attributes by keyword:

    kernel(xp, *inputs)  and, for each input or else None,  gradient(xp, dy, output, *inputs)

    They leave their inputs alone, unless the op is `in_place` on its first.
    """

    name: str
    kernel: Kernel
    gradients: Sequence[Kernel | None] = ()
    rule: Callable[..., Rule] = rules.broadcasting  # from the inputs' shapes and the attributes
    examples: Sequence[Example] = ()
    dtype: Callable[..., Any] | None = None  # from theirs likewise; by default the first input's
    variadic: bool = False  # its one gradient serves any input, whose index it gets before `dy`
    writes_into: Collection[int] = ()  # these inputs' gradients take an array to fill, as `into`
    random: bool = False
    in_place: bool = False
    takes_tables: bool = False  # sparse ones, which are no arrays
    when_testing: Mapping[str, Any] = field(default_factory=dict)  # attributes for evaluation

    def gradient(self, index: int) -> Kernel | None:
        if self.variadic:
            return partial(_with_index, self.gradients[0], index)
        return self.gradients[index] if self.gradients else None

    def shape(self, shapes: Sequence[Shape], attrs: Mapping[str, Any]) -> Shape:
        try:
            return self.rule(*shapes, **attrs).shape(shapes)
        except ValueError as error:
            listed = " and ".join(str(list(shape)) for shape in shapes)
            raise ValueError(f"{self.name} cannot take the shapes {listed}: {error}") from None

    def of_gradient(self, index: int) -> "Op":
        """The op that a program uses for one input's gradient."""
        kernel = self.gradient(index)
        assert kernel

        def rule(_dy: Shape, _output: Shape, *shapes: Shape, **attrs: Any) -> Rule:
            return self.rule(*shapes, **attrs).of_gradient(index)

        return Op(
            f"{self.name}_grad",
            kernel,
            rule=rule,
            dtype=lambda *dtypes, **_: dtypes[2 + index],
            takes_tables=self.takes_tables,
        )


def _with_index(gradient: Any, index: int, xp: Any, *arrays: Any, **attrs: Any) -> Any:
    return gradient(xp, index, *arrays, **attrs)


OPS: dict[str, Op] = {}


def define(name: str, kernel: Kernel, *gradients: Kernel | None, **fields: Any) -> Op:
    OPS[name] = Op(name, kernel, gradients, **fields)
    return OPS[name]


def given_dtype(*_: object, dtype: Any, **__: object) -> Any:
    return dtype
