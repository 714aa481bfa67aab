"""The DataLoader, which turns a dataset into batches of tensors, and can resume in mid-epoch.

A loader's position is its epoch and the number of batches that it has handed out. It resumes by
going through that epoch's order again, and skipping those batches. Its seed and the epoch decide
the order. A batch sampler or a stream that has a `state_dict` keeps its own position instead.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from oarlock.env.parallel import ParallelEnv
from oarlock.errors import Error
from oarlock.graph import devices, program, randomness
from oarlock.graph.tensor import as_array
from oarlock.train.io.batches import as_tensors, collate
from oarlock.train.io.datasets import IterableDataset, TensorDataset
from oarlock.train.io.distributed import DistributedBatchSampler
from oarlock.train.io.samplers import BatchSampler, checked_count, generator_of_pass, in_batches
from oarlock.train.io.workers import END, MakeBatch, WorkerInfo, in_workers


class DataLoader:
    """Yields batches of tensors. Each pass is one epoch.

    With `batch_size=None`, each item of the dataset is a batch already. In static mode,
    `return_list=False` makes each batch a feed for the variables in `feed_list`.

    `num_workers` processes make batches ahead. Each of them reads all of an IterableDataset, unless
    that picks a share with `get_worker_info`. The last four arguments have no effect.
    """

    def __init__(
        self,
        dataset: Any,
        feed_list: Sequence[Any] | None = None,
        places: Any = None,
        return_list: bool = True,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        batch_size: int | None = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        num_workers: int = 0,
        *,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        use_buffer_reader: bool = True,
        prefetch_factor: int = 2,
        use_shared_memory: bool = True,
        persistent_workers: bool = False,
    ) -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn
        self.num_workers = checked_count("num_workers", num_workers, least=0)
        self.drop_last = drop_last
        self._timeout = timeout
        self._worker_init_fn = worker_init_fn
        self._place = _one_place(places)
        self._feed_names = _feed_names(feed_list, return_list)
        self._is_stream = isinstance(dataset, IterableDataset)
        if timeout < 0:
            raise ValueError(f"timeout is a number of seconds, or 0 for none, not {timeout}")

        if self._is_stream and (shuffle or batch_sampler is not None):
            raise ValueError("an IterableDataset has its own order; drop shuffle and batch_sampler")
        if batch_sampler is not None:
            if batch_size != 1 or shuffle or drop_last:
                raise ValueError("give batch_size, shuffle and drop_last to the batch_sampler only")
            batch_size = None
        if batch_size is not None:
            checked_count("batch_size", batch_size)
        self._makes_batches = batch_size is not None or batch_sampler is not None
        if batch_sampler is None and not self._is_stream:
            batch_sampler = BatchSampler(dataset, None, shuffle, batch_size or 1, drop_last)
        self.batch_size = batch_size
        self.batch_sampler: Any = batch_sampler

        self._seed = int(randomness.generator().integers(1 << 63))
        self._epoch = 0
        self._handed_out = 0  # the batches of this epoch
        self._current_pass: object | None = None

    def __len__(self) -> int:
        if self._is_stream:
            raise TypeError("a DataLoader of an IterableDataset has no length")
        return len(self.batch_sampler)

    def __call__(self) -> Iterator[Any]:
        return iter(self)

    def __iter__(self) -> Iterator[Any]:
        if self._current_pass is not None:  # A pass that was left early counts as an epoch too.
            self._end_epoch()
        this_pass = self._current_pass = object()
        skipped = self._handed_out
        if self._position_keeper() is not None:
            skipped = 0
        read = self._read_stream if self._is_stream else self._read_by_index
        with contextlib.closing(read(skipped)) as batches:
            for batch in batches:
                finished = self._finish(batch)
                if self._current_pass is this_pass:
                    self._handed_out += 1
                yield finished
        if self._current_pass is this_pass:
            self._end_epoch()

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was handed out."""
        state = {"seed": self._seed, "epoch": self._epoch, "batches": self._handed_out}
        keeper = self._position_keeper()
        if keeper is None:
            return state
        if self.num_workers and not isinstance(keeper, DistributedBatchSampler):
            raise Error(
                f"workers read ahead, so the state of {type(keeper).__name__} is not the loader's "
                "position; use num_workers=0"
            )
        return state | {"source": keeper.state_dict()}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from the position that `state_dict` returned."""
        keeper = self._position_keeper()
        expected = {"seed", "epoch", "batches"}
        if keeper is not None:
            expected.add("source")
        if state_dict.keys() != expected:
            raise ValueError("the state is not that of a DataLoader with this kind of sampler")
        if keeper is not None:
            keeper.set_state_dict(state_dict["source"])
        self._seed = state_dict["seed"]
        self._epoch = state_dict["epoch"]
        self._handed_out = state_dict["batches"]
        self._current_pass = None

    def _rank_state(self) -> dict[str, Any]:
        """Return what a checkpoint keeps for each rank.

        That leaves out the count of batches. An interrupt may stop the ranks a batch apart, and
        they must resume with equally many.
        """
        state = {"seed": self._seed}
        keeper = self._position_keeper()
        if keeper is not None and not isinstance(keeper, DistributedBatchSampler):
            state["source"] = keeper.state_dict()
        return state

    def _position_keeper(self) -> Any:
        """Return the stream or the batch sampler if it can save its position, and else None."""
        source = self.dataset if self._is_stream else self.batch_sampler
        if hasattr(source, "state_dict") and hasattr(source, "set_state_dict"):
            return source
        return None

    def _end_epoch(self) -> None:
        self._epoch += 1
        self._handed_out = 0
        self._current_pass = None

    # These methods give one pass's batches as arrays.

    def _read_by_index(self, skipped: int) -> Generator[Any, None, None]:
        if not self.num_workers:
            for indices in self._order(self.batch_sampler, skipped):
                yield self._batch_at(indices)
            return
        sampler = self.batch_sampler
        in_step: Iterator[Any] = iter(())
        if isinstance(sampler, DistributedBatchSampler):
            # A checkpoint may hold the sampler itself. So a copy runs ahead for the workers, and
            # the sampler moves on only when a batch is handed out.
            in_step = iter(sampler)
            sampler = copy.copy(sampler)
        for batch in self._in_workers(self._batch_at, self._order(sampler, skipped)):
            next(in_step, None)
            yield batch
        next(in_step, None)

    def _order(self, batch_sampler: Iterable[Any], skipped: int) -> Iterator[Any]:
        """Return the epoch's lists of indices, without the first `skipped` of them."""
        # A random sampler draws its whole order when it is asked for the first index.
        token = generator_of_pass.set(np.random.default_rng([self._seed, self._epoch]))
        try:
            rest = iter(batch_sampler)
            first = list(itertools.islice(rest, 1))
        finally:
            generator_of_pass.reset(token)
        return itertools.islice(itertools.chain(first, rest), skipped, None)

    def _batch_at(self, indices: Sequence[int]) -> Any:
        if self._makes_batches and type(self.dataset) is TensorDataset and not self.collate_fn:
            return [_rows(as_array(each), indices) for each in self.dataset.tensors]
        return self._collate([self.dataset[index] for index in indices])

    def _read_stream(self, skipped: int) -> Generator[Any, None, None]:
        if not self.num_workers:
            yield from self._batches_of_stream(skipped)
            return
        # This generator has not started yet, so each worker's copy reads the stream for itself.
        own_batches = self._batches_of_stream(skipped=0)
        batches = self._in_workers(lambda _: next(own_batches, END), itertools.repeat(None))
        yield from itertools.islice(batches, skipped, None)

    def _batches_of_stream(self, skipped: int) -> Iterator[Any]:
        groups = in_batches(self.dataset, self.batch_size or 1, self.drop_last)
        for samples in itertools.islice(groups, skipped, None):
            yield self._collate(samples)

    def _in_workers(self, make_batch: MakeBatch, requests: Iterable[Any]) -> Iterator[Any]:
        entropy = np.random.SeedSequence([self._seed, self._epoch, ParallelEnv().rank])
        seeds = entropy.generate_state(self.num_workers).tolist()
        infos = [
            WorkerInfo(number, self.num_workers, self.dataset, seed)
            for number, seed in enumerate(seeds)
        ]
        return in_workers(infos, self._worker_init_fn, make_batch, requests, self._timeout)

    def _collate(self, samples: list[Any]) -> Any:
        if self._makes_batches:
            return (self.collate_fn or collate)(samples)
        if self.collate_fn:
            return self.collate_fn(samples[0])
        return samples[0]

    def _finish(self, batch: Any) -> Any:
        """Turn a batch of arrays into what the script gets."""
        # An array that the script's own code has returned may be a buffer that it fills again.
        is_shared = not self.num_workers and (bool(self.collate_fn) or not self._makes_batches)
        batch = as_tensors(batch, self._place or devices.current(), copy=is_shared)
        if not self._feed_names:
            return batch
        if not isinstance(batch, list):
            batch = [batch]
        if len(batch) != len(self._feed_names):
            raise ValueError(
                f"a sample has {len(batch)} fields, but the feed is {self._feed_names}"
            )
        return dict(zip(self._feed_names, batch, strict=True))


def _rows(array: Any, indices: Sequence[int]) -> Any:
    with devices.working_on(array):
        return array[devices.library_of(array).asarray(indices)]


def _one_place(places: Any) -> devices.Place | None:
    if isinstance(places, list | tuple) and not isinstance(places, devices.Place):
        if len(places) != 1:
            raise ValueError("a DataLoader fills one place; with_data_parallel splits its batches")
        places = places[0]
    if places is None:
        return None
    return devices.as_place(places)


def _feed_names(feed_list: Sequence[Any] | None, return_list: bool) -> list[str]:
    if return_list or program.in_dynamic_mode():
        return []
    if not feed_list:
        raise ValueError("return_list=False needs a feed_list, with a variable for each field")
    return [program.name_of(each) for each in feed_list]
