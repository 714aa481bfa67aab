"""Rules, which say how the dimensions of an op's inputs and output relate.

A rule names dimensions as einsum does. The rule of a matrix product is

    Rule(inputs=(("m", "k"), ("k", "n")), output=("m", "n"), summed=["k"])

A name such as "k" is a *factor*, and dimensions with the same factor have the same length. A
dimension may also be a number. That is its length: it relates to no other dimension, and cannot
be split. A sum over the rows that keeps the axis has the output (1, "d1"), for example.

The rule gives the output's shape: here, [2, 3] and [3, 5] give [2, 5]. It also tells the sharding
passes what they may split among ranks, because each factor is of one of three kinds:

- A *free* factor is in the output, and the op can work on any part of it. Half of the rows "m"
  of the first input give half of the output's rows.
- A *summed* factor can be split too, but the results of the parts must be added up. Each half of
  "k" gives a whole [m, n] matrix, and the product is the sum of the two.
- A *whole* factor cannot be split, as with the axis of a softmax. A factor that is neither in the
  output nor listed as summed is whole too, as with the axis of a maximum.

An op's `rule` is a function from its inputs' shapes and its attributes to a Rule. The common ones
are at the end of this file.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

UNKNOWN = -1  # a length that only the feed decides

Shape = tuple[int, ...]
Dim = str | int  # a factor's name, or a fixed length
Dims = tuple[Dim, ...]


class Rule(NamedTuple):
    """A rule lists the dimensions of each input and of the output, and classifies the factors."""

    inputs: tuple[Dims, ...]
    output: Dims
    summed: Collection[Dim] = ()
    whole: Collection[Dim] = ()

    def can_split(self, dim: Dim) -> bool:
        """Say whether a dimension is a free or a summed factor."""
        if isinstance(dim, str) and dim not in self.whole:
            return dim in self.output or dim in self.summed
        return False

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        """Return the output's shape, or raise ValueError if the inputs do not fit together."""
        lengths: dict[Dim, int] = {}  # by factor
        for dims, shape in zip(self.inputs, shapes, strict=True):
            if len(dims) != len(shape):
                raise ValueError(f"one has {len(shape)} axes instead of {len(dims)}")
            for dim, length in zip(dims, shape, strict=True):
                known = _length_of(dim, lengths)
                if known == UNKNOWN:
                    lengths[dim] = length
                elif length not in (known, UNKNOWN):
                    raise ValueError(f"a length of {known} meets one of {length}")
        return tuple(_length_of(dim, lengths) for dim in self.output)

    def of_gradient(self, index: int) -> "Rule":
        """Return the rule of the op that computes the gradient of input number `index`.

        That op takes the output's gradient, the output and all inputs. It can split what this op
        can, and it sums over each such factor that the input lacks. For a matrix product, the
        gradient of the (k, n) input sums over "m". So if the ranks have different rows of a batch,
        their gradients of a weight are added up, which is data parallelism.
        """
        all_dims = {dim for dims in self.inputs for dim in dims}
        splittable = {dim for dim in all_dims if self.can_split(dim)}
        return Rule(
            inputs=(self.output, self.output, *self.inputs),
            output=self.inputs[index],
            summed=splittable - set(self.inputs[index]),
            whole=all_dims - splittable,
        )


def _length_of(dim: Dim, lengths: dict[Dim, int]) -> int:
    if isinstance(dim, int):
        return dim
    return lengths.get(dim, UNKNOWN)


def factors(count: int) -> Dims:
    """Return a factor for each of `count` axes: "d0", "d1" and so on."""
    return tuple(f"d{axis}" for axis in range(count))


def with_length(dims: Dims, axis: int, length: int) -> Dims:
    """Return the dimensions with one of them replaced by a fixed length, which cannot be split."""
    return (*dims[:axis], length, *dims[axis + 1 :])


def broadcasting(*shapes: Shape, **_: object) -> Rule:
    """Return the rule of an op that works element by element, and broadcasts as NumPy does.

    The shapes [4, 3], [4, 1] and [3] get the dimensions (d0, d1), (d0, 1) and (d1,).
    """
    output = factors(max(map(len, shapes)))

    def dim_of(shape: Shape, axis: int) -> Dim:
        lengths = [each[axis] for each in shapes if len(each) >= -axis]
        is_stretched = shape[axis] == 1 and any(length != 1 for length in lengths)
        if is_stretched:
            return 1
        return output[axis]

    def dims_of(shape: Shape) -> Dims:
        # Broadcasting aligns the shapes at their ends, so the axes count from there.
        return tuple(dim_of(shape, axis) for axis in range(-len(shape), 0))

    return Rule(tuple(dims_of(shape) for shape in shapes), output)


def along(shape: Shape, *, axis: Sequence[int], **_: object) -> Rule:
    """Return the rule of an op such as softmax, which keeps the shape and needs some axes whole."""
    dims = factors(len(shape))
    return Rule((dims,), dims, whole=[dims[each] for each in axis])


def reducing(shape: Shape, *, axis: Sequence[int], keepdim: bool, **_: object) -> Rule:
    """Return the rule of an op such as max, which removes some axes and needs them whole."""
    dims = factors(len(shape))
    output: list[Dim] = []
    for position, dim in enumerate(dims):
        if position not in axis:
            output.append(dim)
        elif keepdim:
            output.append(1)
    return Rule((dims,), tuple(output))


def summing(shape: Shape, *, axis: Sequence[int], keepdim: bool, **_: object) -> Rule:
    """Return the rule of a sum, which removes some axes and can work on parts of them."""
    rule = reducing(shape, axis=axis, keepdim=keepdim)
    (dims,) = rule.inputs
    return rule._replace(summed=[dims[each] for each in axis])


def source(*, shape: Shape, **_: object) -> Rule:
    """Return the rule of an op that has no inputs, and makes a whole value of a given shape."""
    return Rule((), tuple(shape))


def unchanged(*shapes: Shape, **_: object) -> Rule:
    """Return the rule of an op that needs every input whole, and keeps the first one's shape."""
    return Rule(shapes, shapes[0])
