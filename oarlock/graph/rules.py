"""How an op's dimensions relate, in the manner of einsum. It gives both shapes and shardings.

A dimension is a factor's name, or a number: its length, where it stands alone and cannot be split.
A factor is *free* if the op can work on any part of it; *summed* if the results of the parts add
up; and *whole* if the op needs all of it, which is the default for one that the output lacks.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

UNKNOWN = -1  # a length that only the feed decides

Shape = tuple[int, ...]
Dims = tuple[str | int, ...]


class Rule(NamedTuple):
    inputs: tuple[Dims, ...]
    output: Dims
    summed: Collection[str | int] = ()
    whole: Collection[str | int] = ()

    def can_split(self, dim: str | int) -> bool:
        kept = dim in self.output or dim in self.summed
        return isinstance(dim, str) and kept and dim not in self.whole

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        """The output's. Raises ValueError if the inputs do not fit together."""
        lengths: dict[str | int, int] = {}
        for dims, shape in zip(self.inputs, shapes, strict=True):
            if len(dims) != len(shape):
                raise ValueError(f"one has {len(shape)} axes instead of {len(dims)}")
            for dim, length in zip(dims, shape, strict=True):
                known = dim if isinstance(dim, int) else lengths.get(dim, UNKNOWN)
                if UNKNOWN not in (known, length) and known != length:
                    raise ValueError(f"a length of {known} meets one of {length}")
                lengths[dim] = max(known, length)
        return tuple(dim if isinstance(dim, int) else lengths[dim] for dim in self.output)

    def of_gradient(self, index: int) -> "Rule":
        """For one input's gradient, from the output's gradient, the output and the inputs."""
        factors = {dim for dims in self.inputs for dim in dims}
        free = {dim for dim in factors if self.can_split(dim)}
        inputs = self.output, self.output, *self.inputs
        return Rule(inputs, self.inputs[index], free - set(self.inputs[index]), factors - free)


def factors(count: int) -> Dims:
    return tuple(f"d{axis}" for axis in range(count))


def broadcasting(*shapes: Shape, **_: object) -> Rule:
    """Element by element, as NumPy broadcasts."""
    output = factors(max(map(len, shapes)))

    def dims(shape: Shape) -> Dims:
        return tuple(
            1
            if shape[axis] == 1 and any(len(s) >= -axis and s[axis] != 1 for s in shapes)
            else output[axis]
            for axis in range(-len(shape), 0)
        )

    return Rule(tuple(map(dims, shapes)), output)


def along(shape: Shape, *, axis: Sequence[int], **_: object) -> Rule:
    """It keeps the shape, but needs these axes whole."""
    dims = factors(len(shape))
    return Rule((dims,), dims, whole=[dims[each] for each in axis])


def reducing(shape: Shape, *, axis: Sequence[int], keepdim: bool, **_: object) -> Rule:
    dims = factors(len(shape))
    kept = (1 if each in axis else dim for each, dim in enumerate(dims))
    return Rule((dims,), tuple(dim for dim in kept if keepdim or dim != 1))


def summing(shape: Shape, *, axis: Sequence[int], keepdim: bool, **_: object) -> Rule:
    rule = reducing(shape, axis=axis, keepdim=keepdim)
    return rule._replace(summed=[rule.inputs[0][each] for each in axis])


def source(*, shape: Shape, **_: object) -> Rule:
    return Rule((), tuple(shape))


def unchanged(*shapes: Shape, **_: object) -> Rule:
    """It needs every input whole, and gives the first one's shape."""
    return Rule(shapes, shapes[0])
