"""What a call is, in the same words for all frameworks, and which calls may stand side by side."""

import functools
import math
from collections.abc import Collection
from typing import NamedTuple

from oarlock.launcher.watching.messages import RawKind, Shapes

# These are the backends' names for operations, without underscores, where they are not the usual.
_OPERATIONS = {
    "allreduce": "all_reduce",
    "allreducecoalesced": "all_reduce",
    "allreducebarrier": "barrier",
    "allgather": "all_gather",
    "allgatherbase": "all_gather",
    "reducescatter": "reduce_scatter",
    "reducescatterbase": "reduce_scatter",
    "alltoall": "all_to_all",
    "alltoallbase": "all_to_all",
}
_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_SAME_SHAPE = ("all_reduce", "broadcast", "reduce")  # All ranks must pass equal tensors to these.
_MOST_SHAPES = 3


class Kind(NamedTuple):
    operation: str
    dtype: str  # This is that of the first tensor, or empty if there is none.
    inputs: Shapes
    outputs: Shapes

    def __str__(self) -> str:
        """Write the call as in 'all_reduce(float32[2, 3])'."""
        shapes = self.inputs or self.outputs
        tensors = [f"{self.dtype}{list(shape)}" for shape in shapes[:_MOST_SHAPES]]
        if len(shapes) > _MOST_SHAPES:
            tensors.append("...")
        return f"{self.operation}({', '.join(tensors)})"


class Essence(NamedTuple):
    """The part of a Kind that must be equal on all ranks."""

    operation: str
    dtype: str
    elements: int | None  # This is None where the ranks' sizes may rightly differ.
    shapes: Shapes


@functools.lru_cache(4096)
def read_kind(raw: RawKind) -> Kind:
    name, dtype, inputs, outputs = raw
    name = name.rpartition(":")[2]
    operation = _OPERATIONS.get(name.replace("_", ""), name.lstrip("_"))
    if operation == "barrier":  # NCCL makes one by an all-reduce.
        return Kind(operation, "", (), ())
    return Kind(operation, _DTYPES.get(dtype, dtype.lower()), inputs, outputs)


def essences(kinds: Collection[Kind]) -> dict[Kind, Essence]:
    """Return what counts of each of the kinds of one call. The ranks agree if those are equal."""
    found = {kind: _essence(kind) for kind in kinds}
    # A flat tensor may well stand for a matrix. But a matrix and its transpose are a mistake.
    if any(not essence.shapes for essence in found.values()):
        return {kind: essence._replace(shapes=()) for kind, essence in found.items()}
    return found


@functools.lru_cache(4096)
def _essence(kind: Kind) -> Essence:
    elements = None
    shapes: Shapes = ()
    if kind.operation in (*_SAME_SHAPE, "reduce_scatter"):
        elements = sum(map(math.prod, kind.inputs))
    elif kind.operation == "all_gather":  # The ranks' parts may differ, but not their sum.
        elements = sum(map(math.prod, kind.outputs))
    if kind.operation in _SAME_SHAPE:
        squeezed = [tuple(size for size in shape if size != 1) for shape in kind.inputs]
        shapes = tuple(shape for shape in squeezed if len(shape) > 1)
    return Essence(kind.operation, kind.dtype, elements, shapes)
