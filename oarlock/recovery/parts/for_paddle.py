"""The parts for Paddle's layers and optimizers."""

from collections.abc import Callable, Mapping
from typing import Any

from oarlock.recovery import waits
from oarlock.recovery.parts.large import Model, Optimizer


class Layer(Model):
    _gradient_flag = "stop_gradient"

    def _running_statistics(self, layer: Any) -> list[Any]:
        return [x for name, x in layer._parameters.items() if name in ("_mean", "_variance")]


class PaddleOptimizer(Optimizer):
    def __init__(self, value: Any, named: Mapping[str, Any]) -> None:
        super().__init__(value, named)
        # Both `step` and `minimize` call this method, and Paddle has no hooks for them.
        waits.wrap(type(value), "_apply_optimize", self._count_and_update)

    def _count_and_update(
        self, update: Callable[..., Any], optimizer: Any, *arguments: Any, **named: Any
    ) -> Any:
        if optimizer is self.value:
            self.count_update()
        return update(optimizer, *arguments, **named)

    def survey(self) -> None:
        self._parameters = []
        for each in self.value._parameter_list:
            if isinstance(each, dict):
                self._parameters += each["params"]
            else:
                self._parameters.append(each)

    def contents(self) -> Any:
        # The `state_dict` lacks a learning rate that is a plain number.
        return super().contents(), self._settings()

    def load(self, contents: Any) -> None:
        state_dict, settings = contents
        super().load(state_dict)
        self._set_settings(settings)

    def _settings(self) -> Any:
        rate = self.value._learning_rate
        if isinstance(rate, float):
            return rate
        return rate.state_dict()

    def _set_settings(self, settings: Any) -> None:
        if isinstance(settings, float):
            self.value.set_lr(settings)
        else:
            self.value._learning_rate.set_state_dict(settings)
