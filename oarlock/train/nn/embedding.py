"""Embeddings, with a dense weight or a sparse table."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from oarlock.graph import program
from oarlock.graph.ops.layout import squeeze
from oarlock.graph.rules import Shape
from oarlock.train.initializers import XavierUniform
from oarlock.train.nn import functional
from oarlock.train.nn.layer import Layer, as_attr
from oarlock.train.parameter import Initializer
from oarlock.train.sparse.lookup import lookup, make_table
from oarlock.train.sparse.table import make_kind


class Embedding(Layer):
    """Maps each id below `num_embeddings` to a trained row. The id `padding_idx` gives zeros.

    In a program, `sparse=True` stores only the rows in use. In eager mode it only lets Adam's
    `lazy_mode` apply.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        weight_attr: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self._padding_id = None
        if padding_idx is not None:
            if not -num_embeddings <= padding_idx < num_embeddings:
                raise ValueError(
                    f"padding_idx {padding_idx} is not among the {num_embeddings} rows"
                )
            self._padding_id = padding_idx % num_embeddings
        shape = [num_embeddings, embedding_dim]
        attr = as_attr(weight_attr)
        table = partial(_table, self._full_name, shape, "float32", bounded=True)
        if sparse and not program.in_dynamic_mode():
            self.weight = table(attr)
            return
        initializer = attr.initializer or XavierUniform()
        if self._padding_id is not None:
            initializer = partial(_with_zero_row, initializer, self._padding_id)
        self.weight = self.create_parameter(shape, replace(attr, initializer=initializer))
        self.weight._is_sparse = sparse
        if sparse and program.state.tracer:
            named = replace(attr, name=self.weight.name)
            program.state.tracer.replay_as(self.weight, partial(table, named))

    def forward(self, x: Any) -> Any:
        if getattr(self.weight, "table", None):
            return lookup(self.weight, x, self._padding_id)
        return functional.embedding(x, self.weight, self._padding_id)


def _with_zero_row(initializer: Initializer, row: int, shape: Shape, dtype: Any) -> Any:
    return initializer(shape, dtype) * (np.arange(shape[0])[:, None] != row)


def sparse_embedding(
    input: Any,
    size: Sequence[int],
    padding_idx: int | None = None,
    is_test: bool = False,
    *,
    param_attr: Any = None,
    dtype: Any = "float32",
) -> Any:
    """Look up any int64 ids in a sparse table, and return their rows.

    `size` is [rows, width], but the number of rows limits nothing: it only scales an initializer.
    Lookups that give `param_attr` the same name share a table. As in Paddle, a last axis of length
    1 is dropped from the ids. `is_test` has no effect, because only a step ever stores a row.
    """
    program.note_static_call()
    table = _table(program.unique_name("embedding"), size, dtype, param_attr, bounded=False)
    if padding_idx is not None and padding_idx < 0:
        padding_idx += size[0]
    if len(input.shape) > 1 and input.shape[-1] == 1:
        input = squeeze(input, -1)
    return lookup(table, input, padding_idx)


def _table(layer_name: str, shape: Sequence[int], dtype: Any, attr: Any, *, bounded: bool) -> Any:
    """Return the program's sparse table with the name in `attr`, or else a new table."""
    attr = as_attr(attr)
    kind = make_kind(shape, dtype, attr.initializer or XavierUniform(), bounded=bounded)
    name = attr.name or program.unique_name(f"{layer_name}.w")
    existing = program.default_main_program().global_block().vars.get(name)
    if existing is None or not existing.table:
        return attr._apply_to(make_table(name, kind, attr.trainable))
    # The first lookup's initializer stays, so the initializers need not agree.
    if kind._replace(initializer=None) != existing.table._replace(initializer=None):
        raise ValueError(f"the table {name!r} has another size or dtype already; rename one")
    return existing
