"""Datasets, which give their samples either by index or as a stream."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

from oarlock.graph import randomness

Sample = TypeVar("Sample")


class Dataset(Generic[Sample]):
    """The base of datasets. A subclass defines `__getitem__` and `__len__`."""

    def __getitem__(self, index: int) -> Sample:
        raise NotImplementedError(f"{type(self).__name__} needs a __getitem__ method")


class IterableDataset(Dataset[Sample]):
    """The base of datasets that are read from start to end. A subclass defines `__iter__`."""

    def __iter__(self) -> Iterator[Sample]:
        raise NotImplementedError(f"{type(self).__name__} needs an __iter__ method")


class TensorDataset(Dataset[tuple[Any, ...]]):
    """Sample number `i` holds row `i` of each of these tensors or arrays."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        if hasattr(tensors, "shape") or not all(hasattr(each, "shape") for each in tensors):
            raise TypeError("TensorDataset takes a list of tensors or arrays, such as [x, labels]")
        lengths = [len(each) for each in tensors]
        if len(set(lengths)) != 1:
            raise ValueError(f"the tensors must have equally many rows, not {lengths}")
        self.tensors = tensors

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return tuple(each[index] for each in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset[Any]):
    """Holds the samples of another dataset that have these indices."""

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset = dataset
        self.indices = indices

    def __getitem__(self, index: int) -> Any:
        return self.dataset[self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


def random_split(dataset: Any, lengths: Sequence[float]) -> list[Subset]:
    """Deal the samples out at random. `lengths` are counts, or shares that add up to 1.

    Ranks, and a job that is restarted, get the same subsets only after the same `seed`.
    """
    total = len(dataset)
    counts = [int(each) for each in lengths]
    if math.isclose(sum(lengths), 1):
        counts = [math.floor(total * share) for share in lengths]
        for index in range(total - sum(counts)):
            counts[index % len(counts)] += 1
    if sum(counts) != total or min(lengths) < 0:
        raise ValueError(
            f"lengths must add up to 1 or to the {total} samples, and none may be negative, "
            f"unlike {list(lengths)}"
        )
    order = randomness.generator().permutation(total).tolist()
    bounds = itertools.accumulate(counts, initial=0)
    return [Subset(dataset, order[start:stop]) for start, stop in itertools.pairwise(bounds)]
