"""Shares a dataset among the ranks."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np

from oarlock.env.parallel import ParallelEnv
from oarlock.graph.parts import span


class DistributedBatchSampler:
    """Yields this rank's batches, each as a list of indices into the dataset.

    The ranks' batches of one step together make up the batch that a single process would get with
    `num_replicas` times the batch size. Each pass is one epoch, and is shuffled differently.

    With `pad`, the first samples are repeated until all ranks have equally many. Without it, each
    sample comes exactly once, as evaluation needs, and some ranks may get one batch less. Ten
    samples on three ranks with a batch size of 3 give:

                  first step   second step   second step without `pad`
        rank 0    [0, 1, 2]    [9]           [9]
        rank 1    [3, 4, 5]    [0]
        rank 2    [6, 7, 8]    [1]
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
        env = ParallelEnv()
        if num_replicas is None:
            num_replicas = env.world_size
        if rank is None:
            rank = env.rank
        if batch_size < 1 or not 0 <= rank < num_replicas:
            raise ValueError(
                f"batch_size must be positive and rank below num_replicas, "
                f"not {batch_size} and {rank} of {num_replicas}"
            )
        self.dataset = dataset
        self.batch_size = batch_size
        self.nranks = num_replicas
        self.rank = rank
        self.epoch = 0
        self._shuffle = shuffle
        self._drop_last = drop_last
        self._pad = pad
        # These two count the samples of this epoch on all ranks together.
        self._handed_out = 0
        self._resume_at = 0  # where the next pass starts, after set_state_dict
        self._pass_is_unfinished = False

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Without this call, the sampler counts by itself."""
        self._pass_is_unfinished = False
        if epoch != self.epoch:
            self.epoch = epoch
            self._handed_out = 0
            self._resume_at = 0

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "samples": self._handed_out}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on after the samples already handed out, on any number of ranks."""
        self.set_epoch(state_dict["epoch"])
        self._handed_out = state_dict["samples"]
        self._resume_at = state_dict["samples"]

    def __iter__(self) -> Iterator[list[int]]:
        if self._pass_is_unfinished:  # A pass that was left early counts as an epoch too.
            self.set_epoch(self.epoch + 1)
        self._pass_is_unfinished = True
        self._handed_out = self._resume_at
        self._resume_at = 0
        for batch in self._batches(skipped=self._handed_out):
            after_step = self._handed_out + self.batch_size * self.nranks
            self._handed_out = min(after_step, len(self.dataset))
            yield batch.tolist()
        self.set_epoch(self.epoch + 1)

    def __len__(self) -> int:
        return len(self._batches(skipped=0))

    def _batches(self, skipped: int) -> list[Any]:
        """Return this rank's batches of the epoch, without the epoch's first `skipped` samples."""
        order = np.arange(len(self.dataset))
        if self._shuffle:
            np.random.RandomState(self.epoch).shuffle(order)
        samples = order[skipped:]
        if self._pad:
            padding = (skipped - len(order)) % self.nranks
            samples = np.concatenate([samples, np.resize(order, padding)])

        step_size = self.batch_size * self.nranks
        end = len(samples)
        if self._drop_last:
            end -= end % step_size
        batches = []
        for start in range(0, end, step_size):
            of_all_ranks = samples[start : start + step_size]
            own = of_all_ranks[span(len(of_all_ranks), self.rank, self.nranks)]
            if len(own):
                batches.append(own)
        return batches
