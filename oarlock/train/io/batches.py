"""Joins samples into a batch of arrays, and turns that into a batch of tensors."""

import contextlib
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oarlock.graph.devices import Place, is_array, library_of, working_on
from oarlock.graph.tensor import Tensor, as_array


def collate(samples: Sequence[Any]) -> Any:
    """Stack the samples field by field, along a new first axis. Text stays in a list."""
    first = as_array(samples[0])
    if isinstance(first, numbers.Number | np.generic) and not isinstance(first, str | bytes):
        return _stack_numbers(samples)
    if is_array(first):
        return _stack(samples)
    if isinstance(first, str | bytes):
        return list(samples)
    if isinstance(first, Mapping):
        return {key: collate([each[key] for each in samples]) for key in first}
    if isinstance(first, Sequence):
        lengths = set(map(len, samples))
        if len(lengths) > 1:
            raise _differing("lengths", lengths)
        return [collate(field) for field in zip(*samples, strict=True)]
    raise TypeError(
        f"a sample holds arrays, tensors, numbers and text, in lists or dicts, and not a "
        f"{type(first).__name__}; give the DataLoader a collate_fn"
    )


def _stack_numbers(samples: Sequence[Any]) -> Any:
    # NumPy would turn numbers with a None or a text among them into an array of objects or texts.
    with contextlib.suppress(ValueError):
        batch = np.array(samples)
        if batch.dtype.kind not in "OSU":
            return batch
    kinds = " and ".join(sorted({type(each).__name__ for each in samples}))
    raise TypeError(
        f"a field with samples of {kinds} makes no array of numbers; mend the samples, or give "
        "the DataLoader a collate_fn"
    )


def _stack(samples: Sequence[Any]) -> Any:
    if isinstance(samples[0], Tensor):
        samples = list(map(as_array, samples))
    try:
        if isinstance(samples[0], np.ndarray):
            return np.array(samples)  # This is several times quicker than np.stack for small rows.
        with working_on(samples[0]):
            return library_of(samples[0]).stack(samples)
    except ValueError:
        raise _differing("shapes", set(map(np.shape, samples))) from None


def _differing(what: str, found: set[Any]) -> ValueError:
    listed = " and ".join(map(str, sorted(found)[:3]))
    return ValueError(
        f"the samples of a batch have different {what}, such as {listed}; pad them, in the data "
        "set or in a collate_fn"
    )


def as_tensors(batch: Any, place: Place, copy: bool) -> Any:
    """Return the batch with a tensor in `place` for each array of numbers, and lists for tuples."""
    array = as_array(batch)
    if is_array(array) and array.dtype.kind in "biuf":
        is_read_only = isinstance(array, np.ndarray) and not array.flags.writeable
        if copy or is_read_only:
            return Tensor(place.copy(array, array.dtype))
        return Tensor(place.hold(array))
    if isinstance(batch, Mapping):
        return {key: as_tensors(each, place, copy) for key, each in batch.items()}
    if isinstance(batch, list | tuple):
        return [as_tensors(each, place, copy) for each in batch]
    return batch
