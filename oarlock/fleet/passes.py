"""What each way of training adds to a program, after its backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oarlock.fleet.geo import GeoWorker
from oarlock.fleet.worker import Worker
from oarlock.graph.devices import to_host
from oarlock.graph.ops.collective import ALL_REDUCE, BROADCAST
from oarlock.graph.program import OPTIMIZE, Block, Variable
from oarlock.graph.rules import UNKNOWN, unchanged
from oarlock.graph.table import Op
from oarlock.kernels.world import init
from oarlock.train.sparse.index import distinct, merged
from oarlock.train.sparse.lookup import ids_of

Pairs = Sequence[tuple[Variable, Variable]]  # each parameter with its gradient


def per_sample(loss: Variable, block: Block) -> Variable | None:
    """A variable with a row for each sample: the nearest to the loss, as a mean divides by that."""
    makers = {op.output.name: op.inputs for op in block.ops if not op.op.in_place}
    ancestors, seen = [loss], {loss.name}
    for each in ancestors:
        ancestors += [x for x in makers.get(each.name, ()) if x.name not in seen]
        seen.update(x.name for x in makers.get(each.name, ()))
    batched = [x for x in ancestors if x.shape[:1] == [UNKNOWN] and is_of_samples(x)]
    return next(iter(batched or [x for x in ancestors if x.is_data and x.ndim]), None)


def is_of_samples(variable: Variable) -> bool:
    """Not a parameter, a table's rows, or the gradient of either."""
    stem = variable if variable.primal is None else variable.primal
    return not (stem.persistable or stem.name.endswith(("@IDS", "@ROWS")))


def add_send(
    block: Block, pairs: Pairs, batch: Variable | None, worker: Callable[[], Worker]
) -> None:
    """The servers step, and the dense parameters take their new values."""
    ids = {weight.name: ids_of(weight, block) for weight, _ in pairs if weight.table}
    inputs = [*(gradient for _, gradient in pairs), *ids.values()]
    inputs += [] if batch is None else [batch]

    def send(xp: Any, *arrays: Any) -> Any:
        values = {each.name: array for each, array in zip(inputs, arrays, strict=True)}
        rows = {name: values[each.name] for name, each in ids.items()}
        samples = 1 if batch is None else len(arrays[-1])
        worker().push(samples, {w.name: (rows.get(w.name), values[g.name]) for w, g in pairs})
        return arrays[0]

    _append(block, "send", send, inputs)
    _add_receiving(block, pairs, worker)


def add_geo_send(block: Block, pairs: Pairs, worker: Callable[[], Worker]) -> None:
    """After the optimizer's own ops."""

    def send(xp: Any, gradient: Any) -> Any:
        geo = worker()
        assert isinstance(geo, GeoWorker)
        geo.count_step()
        return gradient

    _append(block, "geo_send", send, [pairs[0][1]])
    _add_receiving(block, pairs, worker)


def _add_receiving(block: Block, pairs: Pairs, worker: Callable[[], Worker]) -> None:
    for weight, _ in pairs:
        if not weight.table:
            _append(block, "recv", lambda xp, _, name=weight.name: worker().scope[name], [weight])


def add_averaging(block: Block, startup: Block, pairs: Pairs) -> None:
    """All ranks start with the first one's values, and step with the mean of their gradients."""
    for each in block.all_parameters():
        if each.table:
            _append(startup, "c_broadcast_seed", _share_seed, [each])
        else:
            startup.append(BROADCAST, [each], {"src": 0, "ranks": ()})
    for weight, gradient in pairs:
        if weight.table:
            ids = ids_of(weight, block)
            _append(block, "c_allreduce_rows", _mean_rows, [gradient, ids])
            _append(block, "c_allgather_ids", _all_ids, [ids])
        else:
            block.append(ALL_REDUCE, [gradient], {"op": "avg", "ranks": ()}, role=OPTIMIZE)


def _append(block: Block, name: str, kernel: Callable[..., Any], inputs: list[Variable]) -> None:
    op = Op(name, kernel, rule=unchanged, in_place=True, takes_tables=True)
    block.append(op, inputs, {}, role=OPTIMIZE)


def _share_seed(xp: Any, table: Any) -> Any:
    table.seed = init().broadcast_object(table.seed)
    return table


def _mean_rows(xp: Any, rows: Any, ids: Any) -> Any:
    parts = init().all_gather_object((to_host(ids), to_host(rows)))
    return merged(parts)[1] / len(parts)


def _all_ids(xp: Any, ids: Any) -> Any:
    return distinct(np.concatenate(init().all_gather_object(to_host(ids))))
