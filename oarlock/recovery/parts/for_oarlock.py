"""The parts for the objects of `oarlock.train`."""

from collections.abc import Mapping
from typing import Any

from oarlock.env.parallel import ParallelEnv
from oarlock.graph.devices import place_of
from oarlock.graph.ops.batch_norm import running_statistics
from oarlock.graph.scope import global_scope
from oarlock.recovery import arrays, packing
from oarlock.recovery.parts.base import Digest, Stateful
from oarlock.recovery.parts.large import Large, Model, Optimizer
from oarlock.train.checkpoint import ProgramState
from oarlock.train.io import DistributedBatchSampler
from oarlock.train.nn import BatchNorm1D
from oarlock.train.parameter import GRAD_WRITTEN, Parameter


class Layer(Model):
    _gradient_flag = "stop_gradient"

    def _running_statistics(self, layer: Any) -> list[Any]:
        if isinstance(layer, BatchNorm1D) and isinstance(layer._mean, Parameter):
            return [layer._mean, layer._variance]
        return []

    def survey(self) -> None:
        super().survey()
        # They change before a step's collective calls, so they are copied instead of sampled.
        self._statistics = [x for layer in self._layers for x in self._running_statistics(layer)]
        copied = set(map(id, self._statistics))
        self._weights = [each for each in self._parameters if id(each) not in copied]

    def save(self, copies_all: bool) -> None:
        super().save(copies_all)
        self._saved_statistics = [(each, _copy(each.array)) for each in self._statistics]

    def restore(self) -> None:
        super().restore()
        for each, values in self._saved_statistics:
            each.set_value(values)

    def _list_parameters(self) -> list[Any]:
        # In static mode they are variables, whose values belong to the program.
        return [each for each in self.value.parameters() if isinstance(each, Parameter)]

    def _sample(self) -> Any:
        bare = [each.array for each in self._weights]
        return self._probe.read(bare, list(map(id, bare)))

    def has_gradients(self) -> bool:
        return any(each._grad_state == GRAD_WRITTEN for each in self._parameters)


class OwnOptimizer(Optimizer):
    """That of a program has no parameters here, and all its state but the rate in the program."""

    def __init__(self, value: Any, named: Mapping[str, Any]) -> None:
        super().__init__(value, named)
        value._before_update = self.count_update

    def survey(self) -> None:
        self._parameters = self.value._state.parameters

    def scheduler(self) -> Any:
        return self.value._schedule

    def has_gradients(self) -> bool:
        return any(each._grad_state == GRAD_WRITTEN for each in self._parameters)

    def is_on_gpu(self) -> bool:
        return bool(self._parameters) and arrays.on_gpu(self._parameters[0].array)

    def _settings(self) -> Any:
        return self.value._rate_state(), [each._grad_state for each in self._parameters]

    def _set_settings(self, settings: Any) -> None:
        # A gradient of zero makes a parameter take a step, which it does not with no gradient.
        rate_state, grad_states = settings
        self.value._set_rate_state(rate_state)
        for each, grad_state in zip(self._parameters, grad_states, strict=True):
            each._grad_state = grad_state
            each.clear_grad()


class Program(Large):
    """The persistable variables of a static program, as they are in the global scope."""

    def survey(self) -> None:
        self._state = ProgramState(self.value)
        self._scope = global_scope()
        persistable = [each for each in self.value.list_vars() if each.persistable]
        # Running statistics change in the forward pass, and each rank has its own. So they are
        # copied at each step instead of sampled, and the ranks do not compare them.
        self._statistics = running_statistics(self.value)
        dense = [each.name for each in persistable if not each.table]
        self._dense = [name for name in dense if name not in self._statistics]
        self._tables = [each.name for each in persistable if each.table]

    def save(self, copies_all: bool) -> None:
        super().save(copies_all)
        started = [name for name in self._statistics if name in self._scope]
        self._saved_statistics = {name: _copy(self._scope[name]) for name in started}

    def restore(self) -> None:
        super().restore()
        self._scope.update({name: _copy(each) for name, each in self._saved_statistics.items()})

    def digest(self) -> Digest:
        contents = self.contents()
        if contents is None or not self._statistics:
            return super().digest()
        shared = {name: each for name, each in contents.items() if name not in self._statistics}
        return Digest(strict=packing.digest(shared, self._named)[0], has_arrays=True)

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
        return all(name in self._scope for name in (*self._dense, *self._statistics, *self._tables))


def _copy(array: Any) -> Any:
    return place_of(array).copy(array, array.dtype)


class Sampler(Stateful):
    """Its position counts the samples of all ranks, so it suits any rank of a job of any size."""

    def __init__(self, value: Any, named: Mapping[str, Any]) -> None:
        super().__init__(value, named)
        place = ParallelEnv()
        self._follows_job = (value.rank, value.nranks) == (place.rank, place.world_size)

    def save(self, copies_all: bool) -> None:
        self._position = self.value.state_dict()

    def restore(self) -> None:
        self.load(self._position)

    def enter_attempt(self) -> None:
        if self._follows_job:
            place = ParallelEnv()
            self.value.rank = place.rank
            self.value.nranks = place.world_size


class Loader(Stateful):
    """All ranks are at the same position, but each may shuffle with a seed of its own."""

    def __init__(self, value: Any, named: Mapping[str, Any]) -> None:
        super().__init__(value, named)
        self._sampler = None
        if isinstance(value.batch_sampler, DistributedBatchSampler):
            self._sampler = Sampler(value.batch_sampler, named)

    def contents(self) -> Any:
        position = self.value.state_dict()
        del position["seed"]
        return position

    def load(self, contents: Any) -> None:
        self.value.set_state_dict(contents | {"seed": self.value._seed})

    def enter_attempt(self) -> None:
        if self._sampler:
            self._sampler.enter_attempt()


class Metric(Stateful):
    """Each rank counts its own samples. One that has lost its counts gets another's."""

    def digest(self) -> Digest:
        return Digest()
