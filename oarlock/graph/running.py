"""Checks a feed, and runs a list of a program's ops on one place."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oarlock import interrupts
from oarlock.errors import Error
from oarlock.graph.devices import CPU, Place
from oarlock.graph.program import OPTIMIZE, Block, Operator, Variable, name_of
from oarlock.graph.rules import UNKNOWN, Shape
from oarlock.graph.scope import Scope, value_in
from oarlock.graph.tensor import as_array
from oarlock.text import suggestion

Feed = Mapping[str, Any]


def checked_feed(variable: Variable, value: Any, shape: Shape) -> Any:
    """Return a fed value as an array, after checking it against a shape and the variable's dtype.

    A list is converted to the variable's dtype. An array must have that dtype already.
    """
    name = variable.name
    array = as_array(value)
    if not hasattr(array, "dtype"):
        array = np.array(array, variable.dtype)
    if not _fits(array.shape, shape):
        raise ValueError(
            f"the feed {name!r} must have the shape {list(shape)}, not {list(array.shape)}"
        )
    if array.dtype != variable.dtype:
        raise TypeError(
            f"the feed {name!r} must be {variable.dtype}, not {array.dtype}; convert it with astype"
        )
    return array


def _fits(given: Shape, declared: Shape) -> bool:
    if len(given) != len(declared):
        return False
    return all(due in (UNKNOWN, length) for length, due in zip(given, declared, strict=True))


def batch_size(feed: Feed) -> int:
    """Return the length of the feed's first value that is not a scalar, or 1 if all are."""
    for value in feed.values():
        array = as_array(value)
        if isinstance(array, list | tuple) or getattr(array, "shape", None):
            return len(array)
    return 1


def variable_in(block: Block, item: Variable | str, purpose: str) -> Variable:
    """Return the block's variable with this name. `purpose` is a verb for errors, as in "feed"."""
    name = name_of(item)
    if not isinstance(name, str):
        raise TypeError(f"to {purpose}, give a program's variable or its name, not {item!r}")
    if name not in block.vars:
        raise ValueError(f"the program has no {name!r} to {purpose}{suggestion(name, block.vars)}")
    if block.vars[name].table:
        raise ValueError(f"cannot {purpose} the sparse table {name!r}; use a lookup of some rows")
    return block.vars[name]


class Run:
    """Holds the values of one run by name. Persistable ones come from the scope and return there.

    Call `load_inputs` first, and then `execute`.
    """

    def __init__(self, place: Place, scope: Scope, feed: Feed) -> None:
        self.place = place
        self.values = {name: place.hold(array) for name, array in feed.items()}
        self._scope = scope
        self._fetched: set[str] = set()

    def load_inputs(self, operators: Sequence[Operator], fetches: Sequence[Variable]) -> None:
        """Take from the scope each value that is needed, and is neither fed nor computed.

        A missing value is an error here, before any op has run, so the failure changes nothing.
        """
        self._fetched = {each.name for each in fetches}
        available = set(self.values)
        for operator in operators:
            for each in operator.inputs:
                if each.name not in available:
                    self._load(each)
            available.add(operator.output.name)
        for each in fetches:
            if each.name not in available:
                self._load(each)

    def execute(self, operators: Sequence[Operator]) -> None:
        """Run the operators in order.

        From the optimizer's first one on, signals are deferred. So a checkpoint after an interrupt
        never has a step of only some parameters.
        """
        roles = [operator.role for operator in operators]
        if OPTIMIZE not in roles:
            self._execute(operators)
            return
        first = roles.index(OPTIMIZE)
        self._execute(operators[:first])
        with interrupts.deferred:
            self._execute(operators[first:])

    def _execute(self, operators: Sequence[Operator]) -> None:
        xp = self.place.library
        values = self.values
        with self.place.entered():
            for operator in operators:
                arrays = [values[each.name] for each in operator.inputs]
                output = operator.output
                try:
                    result = operator.op.kernel(xp, *arrays, **operator.attrs)
                    if not output.table:
                        result = xp.asarray(result)
                except (ValueError, IndexError) as error:
                    if interrupts.is_interrupt(error):
                        raise
                    shapes = ", ".join(str(list(array.shape)) for array in arrays)
                    raise ValueError(
                        f"{operator!r} failed on the shapes {shapes}: {error}"
                    ) from None
                if output.name in self._fetched and not operator.op.in_place:
                    # The result may be a view of a parameter that a later op changes.
                    result = result.copy()
                values[output.name] = result
                if output.persistable:
                    self._store(operator)

    def _store(self, operator: Operator) -> None:
        """Put an operator's persistable values back into the scope.

        That includes its inputs, because an optimizer changes its state as well as the parameter.
        """
        for each in (operator.output, *operator.inputs):
            if each.persistable:
                self._scope[each.name] = self.values[each.name]

    def _load(self, variable: Variable) -> None:
        """Take one variable's value from the scope, or explain why it has none."""
        name = variable.name
        if variable.is_data:
            raise ValueError(f"the feed lacks {variable!r}")
        if not variable.persistable:
            raise ValueError(f"no op of this program computes {name!r}")
        stored = value_in(self._scope, name)
        if list(stored.shape) != variable.shape:
            raise Error(
                f"the scope's {name!r} has the shape {list(stored.shape)}, not {variable.shape}; "
                "run this program's own startup program"
            )
        if variable.table:
            self.values[name] = stored
        elif variable.on_host:
            self.values[name] = CPU.hold(stored)
        else:
            self.values[name] = self.place.hold(stored)
