"""Puts sparse tables, and lookups in them, into programs.

A run pulls each table once, however many lookups there are. From there on, the pulled rows are an
ordinary small array, and so is their gradient. Lookups of `a` and `b` in the table `emb` become:

    emb@IDS  = distinct_ids(a, b)
    emb@ROWS = pull_sparse(emb, emb@IDS)
    a's rows = embedding(emb@ROWS, find_ids(emb@IDS, a))
    b's rows = embedding(emb@ROWS, find_ids(emb@IDS, b))
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from oarlock.graph import program, randomness
from oarlock.graph.devices import to_host
from oarlock.graph.dispatch import apply, checked
from oarlock.graph.ops.indexing import LOOKUP, check_ids
from oarlock.graph.ops.neural import without_padding
from oarlock.graph.program import Block, Operator, Variable
from oarlock.graph.rules import UNKNOWN, Rule, unchanged
from oarlock.graph.table import Op
from oarlock.train.sparse.index import distinct
from oarlock.train.sparse.table import Kind, Table


def _as_ids(array: Any) -> Any:
    return to_host(array).astype(np.int64, copy=False)  # A uint64 keeps its bits.


def _distinct_ids(xp: Any, *arrays: Any, limit: int | None) -> Any:
    ids = distinct(np.concatenate([_as_ids(array).reshape(-1) for array in arrays]))
    if limit:
        check_ids(ids, limit, "id")
    return ids


def _find_ids(xp: Any, pulled_ids: Any, ids: Any) -> Any:
    """Return the position of each id among the pulled ids, which are sorted."""
    return np.searchsorted(to_host(pulled_ids), _as_ids(ids))


_DISTINCT = Op(
    "distinct_ids",
    _distinct_ids,
    rule=lambda *shapes, limit: Rule(shapes, (UNKNOWN,)),
    dtype=lambda *_, limit: np.int64,
)
_FIND = Op("find_ids", _find_ids, rule=lambda pulled_ids, ids: Rule((pulled_ids, ids), ids))
_PULL = Op(
    "pull_sparse",
    lambda xp, table, ids: table.pull(to_host(ids)),
    # A table's gradient is that of the pulled rows, so it has a row for each of the run's ids.
    gradients=(lambda xp, grad, out, table, ids: grad, None),
    rule=unchanged,
    takes_tables=True,
)
# These are not in the op table, whose tests cannot give them a table or sorted ids.
OPS = (_DISTINCT, _FIND, _PULL)


def make_table(name: str, kind: Kind, trainable: bool) -> Variable:
    """Add a table's variable to the main program. The startup program gives it an empty table."""
    block = program.default_main_program().global_block()
    variable = block.create(name, (UNKNOWN, kind.width), kind.dtype)
    variable.persistable = True
    variable.is_parameter = True
    variable.table = kind
    variable.stop_gradient = not trainable

    def create_table(xp: Any) -> Table:
        return Table(kind, seed=int(randomness.generator().integers(1 << 63)))

    op = Op("create_table", create_table, rule=lambda: Rule((), variable._shape))
    program.default_startup_program().global_block().append(op, [], {}, output=variable)
    return variable


def ids_of(table: Variable, block: Block) -> Variable:
    """Return the variable with the sorted, distinct ids that a run looks up in the table."""
    return block.var(f"{table.name}@IDS")


def lookup(table: Variable, ids: Any, padding_idx: int | None) -> Any:
    """Append a lookup to the main program, and return the variable with the ids' rows."""
    if not isinstance(checked(ids), Variable) or ids.dtype.kind not in "iu":
        raise TypeError(f"ids must be a program's variable of integers, not {ids!r}")
    block = program.default_main_program().global_block()
    if any(each.op is _PULL and each.inputs[0].name == table.name for each in block.ops):
        _extend_pull(block, table, ids)
    else:
        block.rename(apply(_DISTINCT, ids, limit=table.table.limit), f"{table.name}@IDS")
        block.rename(apply(_PULL, table, ids_of(table, block)), f"{table.name}@ROWS")
    positions = apply(_FIND, ids_of(table, block), ids)
    rows = apply(LOOKUP, block.var(f"{table.name}@ROWS"), positions)
    if padding_idx is None:
        return rows
    return without_padding(rows, ids, padding_idx)


def inputs_in_use(operator: Operator, later: Sequence[Operator]) -> Sequence[Variable]:
    """Return the inputs that an operator needs, if only the `later` ones are kept after it."""
    if operator.op is not _DISTINCT:
        return operator.inputs
    finds = [each for each in later if each.op is _FIND and each.inputs[0] is operator.output]
    return [each.inputs[1] for each in finds] or operator.inputs


def _extend_pull(block: Block, table: Variable, ids: Variable) -> None:
    """Add ids to the table's existing pull, and move the ops that compute them ahead of it."""
    pulled_ids = ids_of(table, block)
    start = next(index for index, each in enumerate(block.ops) if each.output is pulled_ids)
    distinct_op = block.ops[start]

    needed = {ids.name}
    moved: list[Operator] = []
    for operator in reversed(block.ops[start:]):
        if operator.output.name not in needed:
            continue
        if operator is distinct_op or operator.op.in_place:
            raise ValueError(
                f"all ids for {table.name} are pulled at once, so they cannot come from its "
                "own rows or from a collective; use a second table"
            )
        needed.update(each.name for each in operator.inputs)
        moved.insert(0, operator)

    extended = replace(distinct_op, inputs=[*distinct_op.inputs, ids])
    others = [each for each in block.ops[start + 1 :] if each not in moved]
    block.ops[start:] = [*moved, extended, *others]
