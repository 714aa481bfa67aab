"""Saves and loads the tables of a job that has no servers.

The trainer's scope holds everything then. It is treated as the shard of a single server, so the
checkpoint is the same as one that servers write.
"""

from typing import NamedTuple

import numpy as np

from oarlock.fleet import checkpoint
from oarlock.fleet.model import Entry, Model
from oarlock.fleet.shard import Shard
from oarlock.graph import devices
from oarlock.graph.scope import Scope, value_in
from oarlock.train.inference import InferenceModel


class _StateNames(NamedTuple):
    """The names under which a scope holds a dense parameter's optimizer state."""

    step_counter: str | None
    moments: list[str]


def save(folder: str, model: Model, scope: Scope, inference: InferenceModel | None) -> None:
    shard = Shard(model, 0, 1)
    shard.sparse = {name: value_in(scope, name) for name in shard.sparse}
    for name, block in shard.dense.items():
        state = _state_names(model[name])
        if state.step_counter is not None:
            block.steps = int(scope.get(state.step_counter, 0))
        arrays = [value_in(scope, each) for each in (name, *state.moments)]
        block.arrays = [devices.to_host(each).reshape(-1) for each in arrays]

    def write(subfolder: str) -> list[str]:
        return checkpoint.write_shard(shard, subfolder)

    checkpoint.save(folder, model, has_state=True, write=write, inference=inference)


def load(folder: str, model: Model, scope: Scope) -> None:
    shard = checkpoint.load(folder, Shard(model, 0, 1), names=None, has_state=True).shard
    device = devices.current()
    scope.update(shard.sparse)
    for name, block in shard.dense.items():
        state = _state_names(model[name])
        # Moments that the checkpoint lacks start again from zero.
        zeros = [np.zeros_like(block.weights) for _ in state.moments]
        for each, array in zip([name, *state.moments], block.arrays + zeros, strict=False):
            scope[each] = device.hold(array.reshape(model[name].variable.shape))
        if state.step_counter is not None:
            scope[state.step_counter] = device.hold(np.array(block.steps))


def _state_names(entry: Entry) -> _StateNames:
    if entry.optimizer is None:
        return _StateNames(None, [])
    step_counter, *moments = entry.optimizer._state_names(entry.variable.name)
    return _StateNames(step_counter, moments)
