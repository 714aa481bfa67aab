"""Embeddings, with a dense weight or a sparse table."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.graph import program
from oarlock.graph.ops.layout import squeeze
from oarlock.train.initializers import XavierUniform
from oarlock.train.nn import functional
from oarlock.train.nn.layer import Layer, as_attr
from oarlock.train.parameter import rescale
from oarlock.train.sparse.lookup import lookup, make_table
from oarlock.train.sparse.table import make_kind


class Embedding(Layer):
    """In a program, `sparse` stores only the rows in use. In eager mode it has no effect."""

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
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx {padding_idx} is not among the {num_embeddings} rows")
        shape = [num_embeddings, embedding_dim]
        self._padding = None if padding_idx is None else padding_idx % num_embeddings
        if sparse and not program.in_dynamic_mode():
            self.weight = _table(self._full_name, shape, "float32", weight_attr, bounded=True)
            return
        self.weight = self.create_parameter(shape, weight_attr)
        if padding_idx is not None:
            rescale(self.weight, np.arange(num_embeddings)[:, None] != self._padding)

    def forward(self, x: Any) -> Any:
        if getattr(self.weight, "table", None):
            return lookup(self.weight, x, self._padding)
        return functional.embedding(x, self.weight, self._padding)


def sparse_embedding(
    input: Any,
    size: Sequence[int],
    padding_idx: int | None = None,
    is_test: bool = False,  # it has no effect, as only a step stores a row
    *,
    param_attr: Any = None,
    dtype: Any = "float32",
) -> Any:
    """The rows for any int64 ids; `size[0]` only scales an initializer. Lookups that give
    `param_attr` the same name share a table. As in Paddle, a last axis of length 1 is dropped.
    """
    table = _table(program.unique_name("embedding"), size, dtype, param_attr, bounded=False)
    if padding_idx is not None and padding_idx < 0:
        padding_idx += size[0]
    ids = squeeze(input, -1) if len(input.shape) > 1 and input.shape[-1] == 1 else input
    return lookup(table, ids, padding_idx)


def _table(layer: str, shape: Sequence[int], dtype: Any, attr: Any, *, bounded: bool) -> Any:
    attr = as_attr(attr)
    kind = make_kind(shape, dtype, attr.initializer or XavierUniform(), bounded=bounded)
    name = attr.name or program.unique_name(f"{layer}.w")
    known = program.default_main_program().global_block().vars.get(name)
    if known is None or not known.table:
        return make_table(name, kind, attr.trainable)
    if kind._replace(initializer=None) != known.table._replace(initializer=None):
        raise ValueError(f"the table {name!r} has another size or dtype already; rename one")
    return known
