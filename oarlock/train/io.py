"""Shares a data set among the ranks."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np

from oarlock.env.parallel import ParallelEnv
from oarlock.graph.parts import span

__all__ = ["DistributedBatchSampler"]


class DistributedBatchSampler:
    """Yields lists of indices. Together the ranks' batches are one process's, `num_replicas` times
    as large. Each pass is one epoch, with an order of its own if it shuffles.

    With `pad`, the first samples come again until the ranks have equally many. Without, each comes
    exactly once, as evaluation needs, and some ranks may get one batch less.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
        *,
        pad: bool = True,
    ) -> None:
        place = ParallelEnv()
        self.nranks = place.world_size if num_replicas is None else num_replicas
        self.rank = place.rank if rank is None else rank
        if batch_size < 1 or not 0 <= self.rank < self.nranks:
            raise ValueError(
                f"batch_size must be positive and rank below num_replicas, "
                f"not {batch_size} and {self.rank} of {self.nranks}"
            )
        self.dataset, self.batch_size = dataset, batch_size
        self._shuffle, self._drop_last, self._pad = shuffle, drop_last, pad
        self.epoch = 0
        self._skip = self._done = 0  # samples of this epoch, on all ranks
        self._left_early = False

    def set_epoch(self, epoch: int) -> None:
        self._left_early = False
        if epoch != self.epoch:
            self.epoch, self._skip, self._done = epoch, 0, 0

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "samples": self._done}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The next pass goes on after the samples that were handed out, on any number of ranks."""
        self.set_epoch(state_dict["epoch"])
        self._skip = self._done = state_dict["samples"]

    def __iter__(self) -> Iterator[list[int]]:
        self.set_epoch(self.epoch + self._left_early)
        self._done, self._skip, self._left_early = self._skip, 0, True
        for batch in self._batches(self._done):
            self._done = min(self._done + self.batch_size * self.nranks, len(self.dataset))
            yield batch.tolist()
        self.set_epoch(self.epoch + 1)

    def __len__(self) -> int:
        return len(self._batches(0))

    def _batches(self, skipped: int) -> list[Any]:
        order, stride = np.arange(len(self.dataset)), self.batch_size * self.nranks
        if self._shuffle:
            np.random.RandomState(self.epoch).shuffle(order)
        padding = (skipped - len(order)) % self.nranks if self._pad else 0
        order = np.concatenate([order[skipped:], np.resize(order, padding)])
        end = len(order) // stride * stride if self._drop_last else len(order)
        wholes = (order[start : start + stride] for start in range(0, end, stride))
        parts = (whole[span(len(whole), self.rank, self.nranks)] for whole in wholes)
        return [part for part in parts if len(part)]
