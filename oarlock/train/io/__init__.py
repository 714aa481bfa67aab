"""Datasets, samplers and the DataLoader, as in `paddle.io`."""

from oarlock.train.io.datasets import Dataset, IterableDataset, Subset, TensorDataset, random_split
from oarlock.train.io.distributed import DistributedBatchSampler
from oarlock.train.io.loader import DataLoader
from oarlock.train.io.samplers import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequenceSampler,
    WeightedRandomSampler,
)
from oarlock.train.io.workers import get_worker_info

__all__ = [
    "BatchSampler",
    "DataLoader",
    "Dataset",
    "DistributedBatchSampler",
    "IterableDataset",
    "RandomSampler",
    "Sampler",
    "SequenceSampler",
    "Subset",
    "TensorDataset",
    "WeightedRandomSampler",
    "get_worker_info",
    "random_split",
]
