"""Data parallelism in eager mode. The averaging itself is in reducer.py."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from oarlock import interrupts
from oarlock.graph.tensor import Tensor
from oarlock.kernels.group import Group
from oarlock.kernels.world import init
from oarlock.train.nn.layer import Layer
from oarlock.train.optimizer.base import Optimizer, optimizers_of
from oarlock.train.parameter import Parameter
from oarlock.train.reducer import BucketSizes, Reducer

_MIB = 2**20

_is_any_model_joining = False


class DataParallel(Layer):
    """Wraps a model on every rank, so that each `backward` averages the ranks' gradients.

    All ranks start from the first rank's weights. Gradients are sent in buckets of
    `comm_buffer_size` MiB. The first layers' bucket is sent last, and has `last_comm_buffer_size`.

    Unused parameters are allowed unless `strict` is true, so `find_unused_parameters` has no
    effect. Nor does `strategy`.
    """

    @interrupts.defer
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
        # A group from the Paddle adapter keeps its Group in the attribute `oarlock`.
        parent: Group = getattr(group, "oarlock", group) or init()
        self._reducer = None
        if parent.size > 1:
            # In a separate group, other calls during backward cannot come between the buckets.
            self._group = parent.subgroup(range(parent.size))
            _check_models_are_alike(self._group, named)
            sizes = BucketSizes(last_comm_buffer_size * _MIB, comm_buffer_size * _MIB)
            self._reducer = Reducer(named, self._group, sizes, strict)
            for buffer in self._reducer.buffers:
                self._group.broadcast(buffer.weights)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self._layers(*inputs, **options)

    def __reduce__(self) -> Any:
        raise TypeError("a DataParallel cannot be copied or pickled; use the model that it wraps")

    def state_dict(self) -> dict[str, Any]:
        """Return the wrapped model's state, under the names that it has without the wrapper."""
        return self._layers.state_dict()

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._layers.set_state_dict(state_dict)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Let gradients add up on their own rank in a `with` block.

        The next `backward` outside the block averages all that has added up.
        """
        reducer = self._reducer
        if not reducer:
            yield
            return
        before = reducer.syncing
        reducer.syncing = False
        try:
            yield
        finally:
            reducer.syncing = before

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        """Let the ranks take different numbers of steps in a `with` block.

        Each step is averaged over the ranks that take it. At the end, all ranks get the weights
        and the optimizers' state of the rank that finished last.
        """
        global _is_any_model_joining
        reducer = self._reducer
        if not reducer:
            yield
            return
        if _is_any_model_joining:
            raise ValueError("only one model can be in join(); wrap all of them as one Layer")
        _is_any_model_joining = reducer.joining = True
        try:
            yield
        finally:
            _is_any_model_joining = reducer.joining = False
        missed_steps = 0
        while reducer.take_empty_step():
            missed_steps += 1
        missed_by_rank = self._group.all_gather(np.array(missed_steps))
        if missed_by_rank.any():
            self._copy_state_from(int(missed_by_rank.argmin()), reducer)

    def _copy_state_from(self, src: int, reducer: Reducer) -> None:
        """Give all ranks the weights, the gradients and the optimizers' state of one rank."""
        for buffer in reducer.buffers:
            self._group.broadcast(buffer.weights, src)
            self._group.broadcast(buffer.gradients, src)
        parameters = self.parameters()
        grad_states = self._group.broadcast_object([each._grad_state for each in parameters], src)
        for each, grad_state in zip(parameters, grad_states, strict=True):
            each._grad_state = grad_state
        for optimizer in optimizers_of(parameters):
            _broadcast_optimizer(self._group, optimizer, src)


def _broadcast_optimizer(group: Group, optimizer: Optimizer, src: int) -> None:
    state = optimizer.state_dict()
    plain_values = {name: each for name, each in state.items() if not isinstance(each, Tensor)}
    for name in sorted(state.keys() - plain_values.keys()):
        group.broadcast(state[name].array, src)
    optimizer.set_state_dict(state | group.broadcast_object(plain_values, src))


def _check_models_are_alike(group: Group, named: Mapping[str, Parameter]) -> None:
    """Raise ValueError on every rank if the parameters differ in name, dtype or shape."""
    own = [f"{name}: {each.dtype}{each.shape}" for name, each in named.items()]
    # The last item makes the lists differ at some position even if one is the other's beginning.
    first, *others = group.all_gather_object([*own, "no more parameters"])
    for rank, other in enumerate(others, start=1):
        for expected, found in zip(first, other, strict=False):
            if expected != found:
                raise ValueError(
                    f"the ranks' models differ: rank {group.ranks[0]} has {expected}, "
                    f"where rank {group.ranks[rank]} has {found}"
                )
