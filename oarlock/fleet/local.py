"""Without servers the scope holds everything. It is saved and loaded as one shard."""

import numpy as np

from oarlock.errors import Error
from oarlock.fleet import checkpoint
from oarlock.fleet.model import Model
from oarlock.fleet.shard import Shard
from oarlock.graph import devices
from oarlock.graph.scope import Scope


def save(folder: str, model: Model, scope: Scope) -> None:
    if missing := model.keys() - scope.keys():
        raise Error(f"{min(missing)!r} has no value in this scope; run the startup program first")
    shard = Shard(model, 0, 1)
    shard.sparse = {name: scope[name] for name in shard.sparse}
    for name, block in shard.dense.items():
        counter, *moments = _state_names(model, name)
        block.steps = int(scope.get(counter, 0))
        block.arrays = [devices.to_host(scope[each]).reshape(-1) for each in (name, *moments)]
    checkpoint.save(folder, model, True, lambda place: checkpoint.write_shard(shard, place))


def load(folder: str, model: Model, scope: Scope) -> None:
    shard, hold = (
        checkpoint.load(folder, Shard(model, 0, 1), None, True).shard,
        devices.current().hold,
    )
    scope.update(shard.sparse)
    for name, block in shard.dense.items():
        (counter, *moments), weights = _state_names(model, name), block.arrays[0]
        arrays = [*block.arrays, *(np.zeros_like(weights) for _ in moments)]
        for each, array in zip([name, *moments], arrays, strict=False):
            scope[each] = hold(array.reshape(model[name].variable.shape))
        if counter:
            scope[counter] = hold(np.array(block.steps))


def _state_names(model: Model, name: str) -> list[str]:
    optimizer = model[name].optimizer
    return optimizer._state_names(name) if optimizer else [""]
