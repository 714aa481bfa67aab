"""The ops that each way of training adds to a program, after its backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oarlock.fleet.geo import GeoWorker
from oarlock.fleet.worker import TableUpdate, Worker
from oarlock.graph.devices import to_host
from oarlock.graph.ops.batch_norm import running_statistics
from oarlock.graph.ops.collective import ALL_REDUCE, BROADCAST
from oarlock.graph.program import OPTIMIZE, Block, Variable
from oarlock.graph.rules import UNKNOWN, unchanged
from oarlock.graph.table import Op
from oarlock.kernels.world import init
from oarlock.train.sparse.index import distinct, merged
from oarlock.train.sparse.lookup import ids_of

Pairs = Sequence[tuple[Variable, Variable]]  # each parameter with its gradient

# A program is rewritten before `init_worker`, so its ops look the worker up each time they run.
GetWorker = Callable[[], Worker]


def find_batch(loss: Variable, block: Block) -> Variable | None:
    """Return a variable whose length is the batch's size, or None if the loss has no such source.

    The one nearest to the loss is chosen, because a mean loss is divided by that one's length.
    """
    ancestors = _ancestors(loss, block)
    for variable in ancestors:
        if variable.shape[:1] == [UNKNOWN] and belongs_to_samples(variable):
            return variable
    for variable in ancestors:  # The program's batch size is fixed.
        if variable.is_data and variable.ndim:
            return variable
    return None


def belongs_to_samples(variable: Variable) -> bool:
    """Return False for a parameter, for a table's ids or rows, and for their gradients."""
    if variable.primal is not None:
        variable = variable.primal
    return not variable.persistable and not variable.name.endswith(("@IDS", "@ROWS"))


def add_send(block: Block, pairs: Pairs, batch: Variable | None, get_worker: GetWorker) -> None:
    """Add the ops of sync and async mode, which push the gradients and receive new values."""
    # A running statistic's own new value travels in the place of a gradient.
    statistics = [block.var(name) for name in sorted(running_statistics(block.program))]
    pairs = [*pairs, *((each, each) for each in statistics if each.is_parameter)]
    id_variables = {weight.name: ids_of(weight, block) for weight, _ in pairs if weight.table}
    inputs = [gradient for _, gradient in pairs]
    inputs += id_variables.values()
    if batch is not None:
        inputs.append(batch)

    def send(xp: Any, *arrays: Any) -> Any:
        values = {variable.name: array for variable, array in zip(inputs, arrays, strict=True)}
        ids = {table: values[variable.name] for table, variable in id_variables.items()}
        updates = {
            weight.name: TableUpdate(ids.get(weight.name), values[gradient.name])
            for weight, gradient in pairs
        }
        samples = 1
        if batch is not None:
            samples = len(values[batch.name])
        get_worker().push(samples, updates)
        return arrays[0]

    _append(block, "send", send, inputs)
    _add_receiving(block, pairs, get_worker)


def add_geo_send(block: Block, pairs: Pairs, get_worker: GetWorker) -> None:
    """Add the ops of geo mode, which must come after the optimizer's own."""

    def send(xp: Any, gradient: Any) -> Any:
        worker = get_worker()
        assert isinstance(worker, GeoWorker)
        worker.count_step()
        return gradient

    _, first_gradient = pairs[0]
    _append(block, "geo_send", send, [first_gradient])
    _add_receiving(block, pairs, get_worker)


def add_averaging(block: Block, startup: Block, pairs: Pairs) -> None:
    """Add the ops of collective training.

    All ranks start with rank 0's values, and step with the mean of their gradients.
    """
    for parameter in block.all_parameters():
        if parameter.table:
            _append(startup, "c_broadcast_seed", _share_seed, [parameter])
        else:
            startup.append(BROADCAST, [parameter], {"src": 0, "ranks": ()})
    for weight, gradient in pairs:
        if weight.table:
            ids = ids_of(weight, block)
            _append(block, "c_allreduce_rows", _mean_rows, [gradient, ids])
            _append(block, "c_allgather_ids", _all_ids, [ids])
        else:
            block.append(ALL_REDUCE, [gradient], {"op": "avg", "ranks": ()}, role=OPTIMIZE)


def _ancestors(variable: Variable, block: Block) -> list[Variable]:
    """Return a variable and all that it is computed from, the nearest first."""
    inputs_by_output = {op.output.name: op.inputs for op in block.ops if not op.op.in_place}
    found = [variable]
    seen = {variable.name}
    for each in found:  # The list grows meanwhile, which makes this a breadth-first search.
        for source in inputs_by_output.get(each.name, ()):
            if source.name not in seen:
                seen.add(source.name)
                found.append(source)
    return found


def _add_receiving(block: Block, pairs: Pairs, get_worker: GetWorker) -> None:
    """Make the running program see the dense values that a push has put into the scope."""

    def receiver(name: str) -> Callable[..., Any]:
        return lambda xp, old_value: get_worker().scope[name]

    for weight, _ in pairs:
        if not weight.table:
            _append(block, "recv", receiver(weight.name), [weight])


def _append(block: Block, name: str, kernel: Callable[..., Any], inputs: list[Variable]) -> None:
    """Append an op whose result replaces its first input."""
    op = Op(name, kernel, rule=unchanged, in_place=True, takes_tables=True)
    block.append(op, inputs, {}, role=OPTIMIZE)


def _share_seed(xp: Any, table: Any) -> Any:
    table.seed = init().broadcast_object(table.seed)
    return table


def _mean_rows(xp: Any, rows: Any, ids: Any) -> Any:
    """Return the mean of all ranks' gradient rows, with one row for each of `_all_ids`."""
    parts = init().all_gather_object((to_host(ids), to_host(rows)))
    _, summed_rows = merged(parts)
    return summed_rows / len(parts)


def _all_ids(xp: Any, ids: Any) -> Any:
    return distinct(np.concatenate(init().all_gather_object(to_host(ids))))
