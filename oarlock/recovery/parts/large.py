"""The parts that are too large to be copied, or even listed, at every step.

A commit takes only a sample that shows an update. It also saves the small *settings*, which may
change early in a step: training modes, frozen parameters, running statistics and learning rates.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from oarlock.recovery import arrays, packing
from oarlock.recovery.packing import Snapshot
from oarlock.recovery.parts.base import Digest, Stateful


class Large(Stateful):
    """A subclass says how to notice an update, and which settings to save at each step."""

    def __init__(self, value: Any, named: Mapping[str, Any]) -> None:
        super().__init__(value, named)
        self._parameters: list[Any] = []  # `survey` lists these.
        self._probe = arrays.Probe()
        self._is_copied = False
        self._saved_settings: Any = None
        self._saved_sample: Any = None
        self.survey()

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

    def sampled_arrays(self) -> Sequence[Any]:
        if self._is_copied:
            return []
        return self._probe.arrays

    def has_been_updated(self) -> bool:
        return bool(self._sample() != self._saved_sample)

    def is_spoilt(self) -> bool:
        return not self._is_copied and self.has_been_updated()

    def restore(self) -> None:
        if self._is_copied:
            super().restore()
        self._set_settings(self._saved_settings)

    def has_gradients(self) -> bool:
        return any(each.grad is not None for each in self._parameters)

    def clear_gradients(self) -> None:
        for each in self._parameters:
            arrays.clear_gradient(each)

    def is_on_gpu(self) -> bool:
        return self._probe.sees_gpu

    def is_sharded(self) -> bool:
        return any(map(arrays.is_sharded, self._parameters))


class Model(Large):
    """Layers with parameters. A subclass lists them, and knows its framework's names."""

    _gradient_flag: str  # This attribute of a parameter says whether it is trained.

    def __init__(self, value: Any, named: Mapping[str, Any]) -> None:
        self._buffers = Snapshot(named)
        self._has_saved_buffers = False
        super().__init__(value, named)

    def _list_parameters(self) -> list[Any]:
        return list(self.value.parameters())

    def _list_layers(self) -> list[Any]:
        return list(self.value.sublayers(include_self=True))

    def _running_statistics(self, layer: Any) -> list[Any]:
        """Each rank has statistics of its own in a batch norm, and any rank's will do."""
        return []

    def report_backward_passes(self, is_wanted: bool) -> None:
        """Have a backward pass count as a collective call, if it may make some in C++."""

    def survey(self) -> None:
        self._parameters = self._list_parameters()
        self._layers = self._list_layers()
        self._with_buffers = [
            index for index, layer in enumerate(self._layers) if getattr(layer, "_buffers", None)
        ]

    def contents(self) -> Any:
        # The `state_dict` lacks the settings, and the buffers that are not persistent.
        return super().contents(), self._settings(), self._list_buffers()

    def load(self, contents: Any) -> None:
        state_dict, settings, buffers = contents
        self._set_buffers(buffers)
        super().load(state_dict)
        self._set_settings(settings)

    def digest(self) -> Digest:
        statistics = {id(x) for layer in self._layers for x in self._running_statistics(layer)}
        weights = [x for x in self._parameters if id(x) not in statistics]
        buffers = [x for own in self._list_buffers().values() for x in own.values()]
        strict, _ = packing.digest(weights, self._named)
        loose, _ = packing.digest([x for x in buffers if id(x) not in statistics], self._named)
        return Digest(strict, loose, has_arrays=True)

    def save(self, copies_all: bool) -> None:
        super().save(copies_all)
        self._has_saved_buffers = bool(self._with_buffers) and not self._is_copied
        if self._has_saved_buffers:
            self._buffers.take(self._list_buffers(), copies_all=False)

    def is_spoilt(self) -> bool:
        return super().is_spoilt() or (self._has_saved_buffers and self._buffers.is_spoilt())

    def restore(self) -> None:
        super().restore()
        if self._has_saved_buffers:
            self._set_buffers(self._buffers.restore())

    def _sample(self) -> Any:
        return self._probe.read(self._parameters, [each.data_ptr() for each in self._parameters])

    def _settings(self) -> Any:
        modes = [layer.training for layer in self._layers]
        return modes, [getattr(each, self._gradient_flag) for each in self._parameters]

    def _set_settings(self, settings: Any) -> None:
        modes, flags = settings
        for layer, is_training in zip(self._layers, modes, strict=False):
            layer.training = is_training
        for each, flag in zip(self._parameters, flags, strict=False):
            setattr(each, self._gradient_flag, flag)

    def _list_buffers(self) -> dict[int, dict[str, Any]]:
        return {index: dict(self._layers[index]._buffers) for index in self._with_buffers}

    def _set_buffers(self, buffers: dict[int, dict[str, Any]]) -> None:
        for index, given in buffers.items():
            own = self._layers[index]._buffers
            # A layer that registers a cache in its first call will do so on a new rank too.
            for name, x in given.items():
                if name in own:
                    own[name] = x


class Optimizer(Large):
    """An optimizer's sample is the number of its updates, so it misses none."""

    before_update: Callable[[], None] | None = None
    _updates = 0

    def scheduler(self) -> Any:
        """Return the scheduler whose state is part of the optimizer's, if there is one."""
        return None

    def count_update(self, *_: object) -> None:
        """A subclass has the framework call this before each update."""
        if self.before_update:
            self.before_update()
        self._updates += 1

    def _sample(self) -> Any:
        return self._updates
