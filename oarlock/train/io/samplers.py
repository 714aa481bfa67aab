"""Samplers, which choose the order of a dataset's samples and group them into batches."""

import contextvars
import itertools
import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np

from oarlock.graph import randomness

Item = TypeVar("Item")

# A DataLoader sets this while it starts a pass, so that it can get the same order again.
generator_of_pass: contextvars.ContextVar[np.random.Generator] = contextvars.ContextVar("generator")


def _generator() -> np.random.Generator:
    return generator_of_pass.get(None) or randomness.generator()


def checked_count(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def in_batches(items: Iterable[Item], size: int, drop_last: bool) -> Iterator[list[Item]]:
    """Yield the items in lists of `size`. The last list may be shorter, unless it is dropped."""
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        if len(batch) == size or not drop_last:
            yield batch


class Sampler(Generic[Item]):
    """The base of samplers. A subclass defines `__iter__`, which yields indices, and `__len__`."""

    def __init__(self, data_source: Any = None) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[Item]:
        raise NotImplementedError(f"{type(self).__name__} needs an __iter__ method")


class SequenceSampler(Sampler[int]):
    """Yields the indices in order."""

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """Yields `num_samples` indices at random. By default that is each index once."""

    def __init__(
        self, data_source: Any, replacement: bool = False, num_samples: int | None = None
    ) -> None:
        super().__init__(data_source)
        self.replacement = replacement
        self._num_samples = num_samples
        if num_samples is not None:
            checked_count("num_samples", num_samples)
            if num_samples > len(data_source) and not replacement:
                raise ValueError(
                    f"drawing {num_samples} of {len(data_source)} samples needs replacement=True"
                )

    def __iter__(self) -> Iterator[int]:
        return map(int, _generator().choice(len(self.data_source), len(self), self.replacement))

    def __len__(self) -> int:
        return self._num_samples or len(self.data_source)


class WeightedRandomSampler(Sampler[int]):
    """Yields `num_samples` indices, each with a chance in proportion to its weight."""

    def __init__(self, weights: Any, num_samples: int, replacement: bool = True) -> None:
        super().__init__()
        self.weights = np.asarray(weights, np.float64)
        self.num_samples = checked_count("num_samples", num_samples)
        self.replacement = replacement
        if (
            self.weights.ndim != 1
            or (self.weights < 0).any()
            or not 0 < self.weights.sum() < np.inf
        ):
            raise ValueError("weights must list a number of at least 0 for each sample, not all 0")
        candidates = np.count_nonzero(self.weights)
        if num_samples > candidates and not replacement:
            raise ValueError(
                f"drawing {num_samples} of {candidates} samples needs replacement=True"
            )

    def __iter__(self) -> Iterator[int]:
        chances = self.weights / self.weights.sum()
        return map(int, _generator().choice(len(chances), len(self), self.replacement, chances))

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[int]]):
    """Yields lists of indices, either into `dataset` or from `sampler`."""

    def __init__(
        self,
        dataset: Any = None,
        sampler: Iterable[int] | None = None,
        shuffle: bool = False,
        batch_size: int = 1,
        drop_last: bool = False,
    ) -> None:
        super().__init__(dataset)
        if sampler is not None:
            if dataset is not None or shuffle:
                raise ValueError("a sampler decides the order by itself; drop dataset and shuffle")
        elif not hasattr(dataset, "__len__"):
            raise TypeError(
                f"batches need a dataset with __len__ and __getitem__, not a "
                f"{type(dataset).__name__}; derive a stream of samples from io.IterableDataset"
            )
        elif shuffle:
            sampler = RandomSampler(dataset)
        else:
            sampler = SequenceSampler(dataset)
        self.sampler: Any = sampler
        self.batch_size = checked_count("batch_size", batch_size)
        self.drop_last = drop_last

    def __iter__(self) -> Iterator[list[int]]:
        return in_batches(self.sampler, self.batch_size, self.drop_last)

    def __len__(self) -> int:
        if self.drop_last:
            return len(self.sampler) // self.batch_size
        return math.ceil(len(self.sampler) / self.batch_size)
