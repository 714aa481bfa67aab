"""A *part* saves, restores and loads the value of one keyword. This file chooses its class."""

import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from oarlock.recovery import arrays, generators
from oarlock.recovery.arrays import is_instance
from oarlock.recovery.parts import base
from oarlock.recovery.parts.base import Part

# The modules on the right import their frameworks, so each is loaded only for a value of its own.
_CLASSES = {
    "oarlock.graph.program.Program": "for_oarlock.Program",
    "oarlock.train.io.DataLoader": "for_oarlock.Loader",
    "oarlock.train.io.DistributedBatchSampler": "for_oarlock.Sampler",
    "oarlock.train.metric.Metric": "for_oarlock.Metric",
    "oarlock.train.nn.layer.Layer": "for_oarlock.Layer",
    "oarlock.train.optimizer.Optimizer": "for_oarlock.OwnOptimizer",
    "paddle.nn.Layer": "for_paddle.Layer",
    "paddle.optimizer.Optimizer": "for_paddle.PaddleOptimizer",
    "torch.nn.Module": "for_torch.Module",
    "torch.optim.Optimizer": "for_torch.make_optimizer",
}


def is_loaded_in_place(value: Any) -> bool:
    """Say whether a value is an object that each rank must have made for itself."""
    is_program = is_instance(value, "oarlock.graph.program", "Program")
    return is_program or callable(getattr(type(value), "state_dict", None))


def unwrapped(value: Any) -> Any:
    """Return the model inside a wrapper for data parallelism, or else the value itself."""
    if is_instance(value, "torch.nn.parallel", "DistributedDataParallel"):
        return value.module
    if is_instance(value, "oarlock.train.parallel", "DataParallel"):
        return value._layers
    return value


def make_named(name: str, named: Mapping[str, Any]) -> Part:
    """Make the part for one of the objects that are loaded in place."""
    value = named[name]
    for theirs, ours in _CLASSES.items():
        if is_instance(value, *theirs.rsplit(".", 1)):
            module, maker = ours.split(".")
            make = getattr(importlib.import_module(f"{__name__}.{module}"), maker)
            part: Part = make(value, named)
            return part
    if not hasattr(value, "load_state_dict") and not hasattr(value, "set_state_dict"):
        raise TypeError(f"{name} has state_dict(), but no load_state_dict() to go with it")
    return base.Stateful(value, named)


def make_plain(value: Any, named: Mapping[str, Any]) -> Part:
    """Make the part for any other value."""
    if type(value) is np.ndarray and arrays.is_array(value):
        return base.NumpyArray(value, named)
    if generators.is_generator(value):
        return base.Generator(value, named)
    return Part(value, named)
