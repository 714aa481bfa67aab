"""Sparse tables in programs.

A run pulls each table once, however many lookups there are. From there on its rows are an ordinary
small array, and so is their gradient:

    emb@IDS  = distinct_ids(a, b)
    emb@ROWS = pull_sparse(emb, emb@IDS)
    a's rows = embedding(emb@ROWS, find_ids(emb@IDS, a))
"""

from dataclasses import replace
from typing import Any

import numpy as np

from oarlock.graph import program, randomness
from oarlock.graph.devices import to_host
from oarlock.graph.dispatch import apply, checked
from oarlock.graph.ops.indexing import LOOKUP, check_ids
from oarlock.graph.ops.layout import unsqueeze
from oarlock.graph.program import Block, Variable
from oarlock.graph.rules import UNKNOWN, Rule
from oarlock.graph.table import Op
from oarlock.train.sparse.index import distinct
from oarlock.train.sparse.table import Kind, Table


def _as_ids(array: Any) -> Any:
    return to_host(array).astype(np.int64, copy=False)  # uint64 keeps its bits


def _distinct_ids(xp: Any, *arrays: Any, limit: int | None) -> Any:
    ids = distinct(np.concatenate([_as_ids(array).reshape(-1) for array in arrays]))
    if limit:
        check_ids(ids, limit, "id")
    return ids


_DISTINCT = Op(
    "distinct_ids",
    _distinct_ids,
    rule=lambda *shapes, limit: Rule(shapes, (UNKNOWN,)),
    dtype=lambda *_, limit: np.int64,
)
_FIND = Op(
    "find_ids",
    lambda xp, known, ids: np.searchsorted(to_host(known), _as_ids(ids)),
    rule=lambda known, ids: Rule((known, ids), ids),
)
_PULL = Op(
    "pull_sparse",
    lambda xp, table, ids: table.pull(to_host(ids)),
    (lambda xp, dy, *_: dy, None),  # so a table's gradient has a row for each of the run's ids
    rule=lambda table, ids: Rule((table, ids), table),
    takes_tables=True,
)


def make_table(name: str, kind: Kind, trainable: bool) -> Variable:
    """A variable that the startup program gives an empty table."""
    block = program.default_main_program().global_block()
    variable = block.create(name, (UNKNOWN, kind.width), kind.dtype)
    variable.persistable = variable.is_parameter = True
    variable.table, variable.stop_gradient = kind, not trainable
    create = Op(
        "create_table",
        lambda xp: Table(kind, int(randomness.generator().integers(1 << 63))),
        rule=lambda: Rule((), variable._shape),
    )
    program.default_startup_program().global_block().append(create, [], {}, variable)
    return variable


def ids_of(table: Variable, block: Block) -> Variable:
    """The sorted ids that a run touches."""
    return block.var(f"{table.name}@IDS")


def lookup(table: Variable, ids: Any, padding_idx: int | None) -> Any:
    if not isinstance(checked(ids), Variable) or ids.dtype.kind not in "iu":
        raise TypeError(f"ids must be a program's variable of integers, not {ids!r}")
    block = program.default_main_program().global_block()
    if any(operator.op is _PULL and operator.inputs[0] is table for operator in block.ops):
        _also_pull(block, table, ids)
    else:
        wanted = _renamed(apply(_DISTINCT, ids, limit=table.table.limit), f"{table.name}@IDS")
        _renamed(apply(_PULL, table, wanted), f"{table.name}@ROWS")
    rows = apply(LOOKUP, block.var(f"{table.name}@ROWS"), apply(_FIND, ids_of(table, block), ids))
    return rows if padding_idx is None else rows * unsqueeze(ids != padding_idx, -1)


def _renamed(variable: Any, name: str) -> Any:
    variable.block.vars[name] = variable.block.vars.pop(variable.name)
    variable.name = name
    return variable


def _also_pull(block: Block, table: Variable, ids: Variable) -> None:
    """Adds ids to the table's pull, and moves the ops that compute them ahead of it."""
    at = next(n for n, each in enumerate(block.ops) if each.output is ids_of(table, block))
    collecting, needed, ahead = block.ops[at], {ids.name}, []
    for operator in reversed(block.ops[at:]):
        if operator.output.name in needed:
            if operator is collecting or operator.op.in_place:
                raise ValueError(
                    f"all ids for {table.name} are pulled at once, so they cannot come from its "
                    "own rows or from a collective; use a second table"
                )
            needed.update(each.name for each in operator.inputs)
            ahead.append(operator)
    rest = [each for each in block.ops[at + 1 :] if each not in ahead]
    block.ops[at:] = [*ahead[::-1], replace(collecting, inputs=[*collecting.inputs, ids]), *rest]
