"""Data parallelism in eager mode."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from oarlock.graph.tensor import Tensor
from oarlock.kernels.group import Group
from oarlock.kernels.world import init
from oarlock.train import optimizer
from oarlock.train.nn.layer import Layer
from oarlock.train.parameter import Parameter
from oarlock.train.reducer import Reducer

_joining: list[Reducer] = []


class DataParallel(Layer):
    """Every rank wraps its model, starts from the first rank's weights, and finds the average of
    all ranks' gradients after each `backward`. The buffers' sizes are in MiB.

    Unused parameters are always allowed, unless it is `strict`.
    """

    def __init__(
        self,
        layers: Layer,
        strategy: object = None,
        comm_buffer_size: float = 25,
        last_comm_buffer_size: float = 1,
        find_unused_parameters: bool = False,
        group: Any = None,
        *,
        strict: bool = False,
    ) -> None:
        super().__init__()
        self._layers = layers
        named = dict(layers.named_parameters())
        if not named or not all(isinstance(each, Parameter) for each in named.values()):
            raise ValueError("DataParallel needs a layer with parameters, made in eager mode")
        parent: Group = getattr(group, "oarlock", group) or init()
        self._reducer = None
        if parent.size > 1:
            # Of its own, so that other calls during backward cannot come between its buckets.
            self._group = parent.subgroup(range(parent.size))
            _check_alike(self._group, named)
            limits = last_comm_buffer_size * 2**20, comm_buffer_size * 2**20
            self._reducer = Reducer(named, self._group, limits, strict)
            for store in self._reducer.stores:
                self._group.broadcast(store.flat.weights)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self._layers(*inputs, **options)

    def __reduce__(self) -> Any:
        raise TypeError("a DataParallel cannot be copied or pickled; use the model that it wraps")

    def state_dict(self) -> dict[str, Any]:
        """With the names that the model has by itself."""
        return self._layers.state_dict()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Inside, gradients only add up on their rank. The next `backward` averages them all."""
        reducer = self._reducer
        if not reducer:
            yield
            return
        before, reducer.syncing = reducer.syncing, False
        try:
            yield
        finally:
            reducer.syncing = before

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        """Inside, ranks may take different numbers of steps, and each averages over those that
        take it. At the end all get the weights and the optimizers' state of the last to finish.
        """
        reducer = self._reducer
        if not reducer:
            yield
            return
        if _joining:
            raise ValueError("only one model can be in join(); wrap all of them as one Layer")
        _joining.append(reducer)
        reducer.joining = True
        try:
            yield
        finally:
            reducer.joining = False
            _joining.clear()
        missed = 0
        while reducer.shadow():
            missed += 1
        everyones = self._group.all_gather(np.array(missed))
        if everyones.any():
            self._copy_from(int(everyones.argmin()), reducer)

    def _copy_from(self, src: int, reducer: Reducer) -> None:
        group, parameters = self._group, self.parameters()
        for store in reducer.stores:
            group.broadcast(store.flat.weights, src)
            group.broadcast(store.flat.gradients, src)
        kinds = group.broadcast_object([each._has for each in parameters], src)
        for each, has in zip(parameters, kinds, strict=True):
            each._has = has
        ours = set(map(id, parameters))
        for stepper in list(optimizer.living.values()):
            if not ours.isdisjoint(map(id, stepper._parameters)):
                state = stepper.state_dict()
                plain = {k: v for k, v in state.items() if not isinstance(v, Tensor)}
                for name in sorted(state.keys() - plain.keys()):
                    group.broadcast(state[name].array, src)
                stepper.set_state_dict(state | group.broadcast_object(plain, src))


def _check_alike(group: Group, named: Mapping[str, Parameter]) -> None:
    mine = [f"{name}: {each.dtype}{each.shape}" for name, each in named.items()]
    first, *others = group.all_gather_object([*mine, "no more parameters"])
    for rank, theirs in enumerate(others, 1):
        for usual, odd in zip(first, theirs, strict=False):
            if usual != odd:
                raise ValueError(
                    f"the ranks' models differ: rank {group.ranks[0]} has {usual}, "
                    f"where rank {group.ranks[rank]} has {odd}"
                )
