"""The parts for PyTorch's modules and optimizers."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.nn.parameter import is_lazy
from torch.utils.hooks import unserializable_hook

from oarlock.kernels import observation
from oarlock.recovery.arrays import is_instance
from oarlock.recovery.parts.base import Part, Stateful
from oarlock.recovery.parts.large import Model, Optimizer


class Module(Model):
    _gradient_flag = "requires_grad"
    _hooks: Sequence[Any] = ()

    def _list_parameters(self) -> list[Any]:
        # A lazy module's parameters have no memory before its first call.
        return [each for each in self.value.parameters() if not is_lazy(each)]

    def _list_layers(self) -> list[Any]:
        return list(self.value.modules())

    def _running_statistics(self, layer: Any) -> list[Any]:
        if "running_mean" in layer._buffers:
            return list(layer._buffers.values())
        return []

    def report_backward_passes(self, is_wanted: bool) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = ()
        if is_wanted:
            trained = [each for each in self._parameters if each.requires_grad]
            report = unserializable_hook(_report_call)  # Otherwise saving a tensor would warn.
            self._hooks = [each.register_hook(report) for each in trained[:1] + trained[-1:]]


def _report_call(gradient: Any) -> None:
    if observer := observation.observer:
        observer()


def make_optimizer(value: Any, named: Mapping[str, Any]) -> Part:
    # A wrapper, such as Accelerate's, has no hooks by which to count its updates.
    if "_optimizer_step_pre_hooks" not in vars(value):
        return Stateful(value, named)
    return TorchOptimizer(value, named)


class TorchOptimizer(Optimizer):
    def __init__(self, value: Any, named: Mapping[str, Any]) -> None:
        super().__init__(value, named)
        # This comes before the step, as a closure may make a collective call in the middle of it.
        value.register_step_pre_hook(self.count_update)

    def survey(self) -> None:
        self._parameters = [each for group in self.value.param_groups for each in group["params"]]

    def is_sharded(self) -> bool:
        is_zero = is_instance(self.value, "torch.distributed.optim", "ZeroRedundancyOptimizer")
        return is_zero or super().is_sharded()

    def is_on_gpu(self) -> bool:
        return bool(self._parameters) and not self._parameters[0].is_cpu

    def _settings(self) -> Any:
        return [group.copy() for group in self.value.param_groups]

    def _set_settings(self, settings: Any) -> None:
        for group, saved in zip(self.value.param_groups, settings, strict=False):
            group.update(saved)
