"""The parts that are too large to be copied, or even listed, at every step.

Weights and an optimizer's moments usually change only after a step's last collective, where no
loss can interrupt. So they are only sampled, to make sure of that. What changes earlier in a step
is saved: running statistics, training modes and learning rates.
"""

import operator
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from oarlock.kernels import observation
from oarlock.recovery import arrays, generators, packing, parts
from oarlock.recovery.arrays import is_instance
from oarlock.recovery.packing import Snapshot
from oarlock.recovery.parts import Part, Stateful

_TRAINING = operator.attrgetter("training")
_ARRAY = operator.attrgetter("array")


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


def make_part(value: Any, named: Mapping[str, Any]) -> Part:
    if type(value) is np.ndarray and arrays.is_array(value):
        return parts.NumpyArray(value, named)
    if generators.is_generator(value):
        return parts.Generator(value, named)
    if not is_loaded_in_place(value):
        return Part(value, named)
    kinds: dict[tuple[str, str], type[Part]] = {
        ("torch.nn", "Module"): TorchModule,
        ("torch.optim", "Optimizer"): TorchOptimizer,
        ("oarlock.train.nn.layer", "Layer"): Layer,
        ("oarlock.train.optimizer", "Optimizer"): OwnOptimizer,
        ("oarlock.train.io", "DistributedBatchSampler"): parts.Sampler,
        ("oarlock.graph.program", "Program"): Program,
    }
    for (module, name), kind in kinds.items():
        if is_instance(value, module, name):
            return kind(value, named)
    return Stateful(value, named)


class Large(Stateful):
    """A subclass says how to notice an update, and which settings to save at each step."""

    def __init__(self, value: Any, named: Mapping[str, Any]) -> None:
        super().__init__(value, named)
        self._probe = arrays.Probe()
        self._is_copied = False
        self.survey()

    def survey(self) -> None:
        """List the parameters and layers anew. That takes too long to be done at every step."""
        self._parameters: list[Any] = []

    def _sample(self) -> Any:
        """Return something that changes with each update."""
        raise NotImplementedError

    def _settings(self) -> Any:
        return None

    def _set_settings(self, settings: Any) -> None:
        pass

    def save(self, copies_all: bool) -> None:
        self._saved_settings = self._settings()
        self._saved_sample = self._sample()
        self._is_copied = copies_all or self.is_on_gpu()
        if self._is_copied:
            super().save(copies_all=True)

    def has_been_updated(self) -> bool:
        return bool(self._sample() != self._saved_sample)

    def is_spoilt(self) -> bool:
        return not self._is_copied and self.has_been_updated()

    def restore(self) -> None:
        for each in self._parameters:
            arrays.clear_gradient(each)
        if self._is_copied:
            super().restore()
        self._set_settings(self._saved_settings)

    def is_on_gpu(self) -> bool:
        return self._probe.sees_gpu

    def is_sharded(self) -> bool:
        self.survey()
        return super().is_sharded() or any(map(parts.is_sharded_tensor, self._parameters))


class Layer(Large):
    """A model of `oarlock.train`."""

    def survey(self) -> None:
        self._parameters = [each for each in self.value.parameters() if arrays.is_array(each)]
        self._layers = self.value.sublayers(include_self=True)

    def contents(self) -> Any:
        return super().contents(), self._settings()

    def load(self, contents: Any) -> None:
        super().load(contents[0])
        self._set_settings(contents[1])

    def digests(self) -> tuple[str, str]:
        return packing.digest(self._parameters, self._named), ""

    def _sample(self) -> Any:
        bare = list(map(_ARRAY, self._parameters))
        return self._probe.read(bare, list(map(id, bare)))

    def _settings(self) -> Any:
        return list(map(_TRAINING, self._layers))

    def _set_settings(self, settings: Any) -> None:
        for layer, is_training in zip(self._layers, settings, strict=False):
            layer.training = is_training


class TorchModule(Layer):
    def __init__(self, value: Any, named: Mapping[str, Any]) -> None:
        super().__init__(value, named)
        self._buffers = Snapshot(named)
        # DDP makes its calls in C++, so a backward pass stands for them.
        trained = [each for each in self._parameters if each.requires_grad]
        self._hooks = [each.register_hook(_report_call) for each in trained[:1] + trained[-1:]]
        self._address_of = sys.modules["torch"].Tensor.data_ptr

    def survey(self) -> None:
        # A lazy module's parameters have no memory before its first call.
        is_lazy = sys.modules["torch"].nn.parameter.is_lazy
        self._parameters = [each for each in self.value.parameters() if not is_lazy(each)]
        self._layers = list(self.value.modules())
        self._with_buffers = [layer for layer in self._layers if layer._buffers]

    def contents(self) -> Any:
        # The `state_dict` lacks the buffers that are not persistent.
        return super().contents(), self._list_buffers()

    def load(self, contents: Any) -> None:
        self._set_buffers(contents[1])
        super().load(contents[0])

    def save(self, copies_all: bool) -> None:
        super().save(copies_all)
        if self._with_buffers and not self._is_copied:
            self._buffers.take(self._list_buffers(), copies_all=False)

    def is_spoilt(self) -> bool:
        return super().is_spoilt() or (not self._is_copied and self._buffers.is_spoilt())

    def restore(self) -> None:
        super().restore()
        if self._with_buffers and not self._is_copied:
            self._set_buffers(self._buffers.restore())

    def digests(self) -> tuple[str, str]:
        # Each rank has running statistics of its own, and any rank's will do for another.
        others = [layer._buffers for layer in self._layers if not hasattr(layer, "running_mean")]
        return super().digests()[0], packing.digest(others, self._named)

    def _sample(self) -> Any:
        return self._probe.read(self._parameters, list(map(self._address_of, self._parameters)))

    def stop_reporting(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _list_buffers(self) -> list[dict[str, Any]]:
        return [dict(layer._buffers) for layer in self._with_buffers]

    def _set_buffers(self, buffers: list[dict[str, Any]]) -> None:
        for layer, own in zip(self._with_buffers, buffers, strict=False):
            layer._buffers.update(own)


def _report_call(gradient: Any) -> None:
    if observer := observation.observer:
        observer()


vars(_report_call)["__torch_unserializable__"] = True  # Otherwise saving a tensor would warn.


class Optimizer(Large):
    def has_gradients(self) -> bool:
        raise NotImplementedError


class OwnOptimizer(Optimizer):
    """An optimizer of `oarlock.train`. That of a program has all its state in the program."""

    def survey(self) -> None:
        self._parameters = [each for each in self.value._parameters if arrays.is_array(each)]

    def contents(self) -> Any:
        if not self._parameters:
            return self.value.get_lr()
        return super().contents()

    def load(self, contents: Any) -> None:
        if not self._parameters:
            self.value.set_lr(contents)
        else:
            super().load(contents)

    def has_gradients(self) -> bool:
        from oarlock.train.parameter import GRAD_WRITTEN

        return any(each._grad_state == GRAD_WRITTEN for each in self._parameters)

    def is_on_gpu(self) -> bool:
        return bool(self._parameters) and arrays.on_gpu(self._parameters[0].array)

    def _sample(self) -> Any:
        return sum(self.value._steps)

    def _settings(self) -> Any:
        return self.value._rate, [each._grad_state for each in self._parameters]

    def _set_settings(self, settings: Any) -> None:
        # A gradient of zero makes a parameter take a step, which it does not with no gradient.
        self.value._rate, grad_states = settings
        for each, grad_state in zip(self._parameters, grad_states, strict=True):
            each._grad_state = grad_state
            each.clear_grad()


class TorchOptimizer(Optimizer):
    def __init__(self, value: Any, named: Mapping[str, Any]) -> None:
        super().__init__(value, named)
        self._steps = steps = [0]

        def count(*_: object) -> None:
            steps[0] += 1

        # This comes before the step, as a closure may make a collective call in the middle of it.
        if hasattr(value, "_optimizer_step_pre_hooks"):
            value.register_step_pre_hook(count)

    def survey(self) -> None:
        self._parameters = [each for group in self.value.param_groups for each in group["params"]]

    def has_gradients(self) -> bool:
        return any(each.grad is not None for each in self._parameters)

    def is_on_gpu(self) -> bool:
        return bool(self._parameters) and not self._parameters[0].is_cpu

    def _sample(self) -> Any:
        return self._steps[0]

    def _settings(self) -> Any:
        return [group.copy() for group in self.value.param_groups]

    def _set_settings(self, settings: Any) -> None:
        for group, saved in zip(self.value.param_groups, settings, strict=False):
            group.update(saved)


class Program(Large):
    """The persistable variables of a static program, as they are in the global scope."""

    def survey(self) -> None:
        from oarlock.graph.scope import global_scope
        from oarlock.train.checkpoint import ProgramState

        self._state = ProgramState(self.value)
        self._scope = global_scope()
        self._parameters = []
        persistable = [each for each in self.value.list_vars() if each.persistable]
        self._dense = [each.name for each in persistable if not each.table]
        self._tables = [each.name for each in persistable if each.table]

    def contents(self) -> Any:
        if not self._has_started():
            return None
        return self._state.state_dict()

    def load(self, contents: Any) -> None:
        if contents is not None:
            self._state.set_state_dict(contents)

    def is_sharded(self) -> bool:
        # Fleet keeps the values on its servers, and fetches them before each run.
        return bool(self.value.layout or self._scope._before_run)

    def _sample(self) -> Any:
        if not self._has_started():
            return None
        dense = [self._scope[name] for name in self._dense]
        steps = [self._scope[name].steps for name in self._tables]
        return self._probe.read(dense, list(map(id, dense))), steps

    def _has_started(self) -> bool:
        """The startup program may make collective calls, so the function itself may run it."""
        return all(name in self._scope for name in self._dense + self._tables)
