"""Runs a list of a program's ops on one place."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oarlock.errors import Error
from oarlock.graph.devices import CPU, Place
from oarlock.graph.program import Block, Operator, Variable
from oarlock.graph.rules import UNKNOWN, Shape
from oarlock.graph.scope import Scope
from oarlock.graph.tensor import Tensor
from oarlock.text import suggestion


def as_array(value: Any) -> Any:
    return value.array if isinstance(value, Tensor) else value


def checked_feed(variable: Variable, value: Any, shape: Shape) -> Any:
    """A list takes the variable's dtype. An array must have it."""
    name, array = variable.name, as_array(value)
    if not hasattr(array, "dtype"):
        array = np.array(array, variable.dtype)
    pairs = zip(shape, array.shape, strict=False)
    if len(shape) != array.ndim or any(due not in (UNKNOWN, given) for due, given in pairs):
        raise ValueError(
            f"the feed {name!r} must have the shape {list(shape)}, not {list(array.shape)}"
        )
    if array.dtype != variable.dtype:
        raise TypeError(
            f"the feed {name!r} must be {variable.dtype}, not {array.dtype}; convert it with astype"
        )
    return array


def batch_size(feed: Mapping[str, Any]) -> int:
    """The length of the first value that has one."""
    arrays = map(as_array, feed.values())
    return next(
        (len(x) for x in arrays if isinstance(x, list | tuple) or getattr(x, "shape", None)), 1
    )


def variable_in(block: Block, item: Variable | str, purpose: str) -> Variable:
    name = getattr(item, "name", item)
    if not isinstance(name, str):
        raise TypeError(f"to {purpose}, give a program's variable or its name, not {item!r}")
    if name not in block.vars:
        raise ValueError(f"the program has no {name!r} to {purpose}{suggestion(name, block.vars)}")
    if block.vars[name].table:
        raise ValueError(f"cannot {purpose} the sparse table {name!r}; use a lookup of some rows")
    return block.vars[name]


class Run:
    """The values of one run. Persistable ones come from the scope, and go back there."""

    def __init__(self, place: Place, scope: Scope, feed: Mapping[str, Any]) -> None:
        self.place = place
        self.values = {name: place.hold(array) for name, array in feed.items()}
        self._scope = scope
        self._fetched: set[str] = set()

    def require(self, operators: Sequence[Operator], fetches: Sequence[Variable]) -> None:
        """Before anything runs, so that a failure changes nothing."""
        known, self._fetched = set(self.values), {each.name for each in fetches}
        for inputs, output in [*((o.inputs, o.output.name) for o in operators), (fetches, "")]:
            for each in inputs:
                if each.name not in known:
                    self._load(each)
            known.add(output)

    def do(self, operators: Sequence[Operator]) -> None:
        xp, values = self.place.library, self.values
        with self.place.entered():
            for operator in operators:
                arrays, output = [values[each.name] for each in operator.inputs], operator.output
                try:
                    result = operator.op.kernel(xp, *arrays, **operator.attrs)
                    result = result if output.table else xp.asarray(result)
                except (ValueError, IndexError) as error:
                    shapes = ", ".join(str(list(array.shape)) for array in arrays)
                    raise ValueError(
                        f"{operator!r} failed on the shapes {shapes}: {error}"
                    ) from None
                if output.name in self._fetched and not operator.op.in_place:
                    result = result.copy()  # it may be a view of a parameter that is yet to change
                values[output.name] = result
                if output.persistable:
                    for each in [output, *operator.inputs]:  # an optimizer changes its state too
                        if each.persistable:
                            self._scope[each.name] = values[each.name]

    def _load(self, variable: Variable) -> None:
        name = variable.name
        if variable.is_data:
            raise ValueError(f"the feed lacks {variable!r}")
        if not variable.persistable:
            raise ValueError(f"no op of this program computes {name!r}")
        if name not in self._scope:
            raise Error(f"{name!r} has no value in this scope; run the startup program first")
        if (shape := list(self._scope[name].shape)) != variable.shape:
            raise Error(
                f"the scope's {name!r} has the shape {shape}, not {variable.shape}; "
                "run this program's own startup program"
            )
        held = self._scope[name]
        if variable.table:
            self.values[name] = held
        else:
            self.values[name] = (CPU if variable.on_host else self.place).hold(held)
