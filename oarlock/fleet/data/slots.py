"""Parses Paddle's slot format, which is what a dataset's pipe command prints.

Each line is one sample. It has a *slot* for each of the dataset's variables, which is a count and
then so many values. For a label and three floats, a line is

    1 0 3 0.5 0.25 1.0
"""

import codecs
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock.graph.program import Variable
from oarlock.text import counted, shortened

# A data generator ends each line with this and the number of the input's line that it came from.
ORIGIN_MARK = "\x02"

# Before 2.3, `loadtxt` falls back on a float where an integer does not parse, and so changes ids.
_NUMPY_ROUNDS_IDS = np.lib.NumpyVersion(np.__version__) < "2.3.0"


class Slot(NamedTuple):
    name: str
    dtype: Any  # This is `object` for a slot that holds one word of text.
    shape: tuple[int, ...]  # of one sample


class MalformedLine(Exception):
    """Says what is wrong with the line at `index` among those that were parsed."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(reason)
        self.index = index


def slot_for(variable: Variable) -> Slot:
    """Return the slot that feeds a variable, whose first axis runs over the samples."""
    if not isinstance(variable, Variable) or not variable.is_data:
        raise TypeError(f"use_var must list variables from static.data, not {variable!r}")
    if variable.dtype not in (np.int64, np.float32, np.float64):
        raise TypeError(f"a dataset holds int64, float32 or float64, unlike {variable!r}")
    shape = variable._shape[1:]
    if not variable.ndim or min(shape, default=1) < 1:
        raise ValueError(
            f"a dataset needs an axis of samples and then fixed lengths, unlike {variable!r}"
        )
    return Slot(variable.name, variable.dtype, shape)


def record_dtype(slots: Sequence[Slot]) -> Any:
    """Return the structured dtype of one sample, which has a field for each slot."""
    return np.dtype([(slot.name, slot.dtype, slot.shape) for slot in slots])


def parse(lines: Sequence[bytes], slots: Sequence[Slot]) -> Any:
    """Return an array with a record for each line that is not blank, or raise MalformedLine."""
    if any(map(bytes.strip, lines)):  # NumPy would warn of a text without samples.
        # Ids are often hashes, which may be printed with or without a sign.
        for id_dtype in np.int64, np.uint64:
            records = _parse_at_once(lines, slots, id_dtype)
            if records is not None:
                return records
    return _parse_one_by_one(lines, slots)


def _parse_at_once(lines: Sequence[bytes], slots: Sequence[Slot], id_dtype: Any) -> Any:
    """Parse with NumPy, which is quick. Return None if it finds fault with any line."""
    fields: list[Any] = []
    for index, slot in enumerate(slots):
        dtype = slot.dtype
        if dtype == np.int64:
            dtype = id_dtype
        fields += [(f"count{index}", np.int64), (f"values{index}", dtype, slot.shape)]
    converters: Any = None
    if _NUMPY_ROUNDS_IDS:
        converters = dict.fromkeys(_id_columns(slots), _as_id)
    try:
        table = np.loadtxt(lines, fields, ORIGIN_MARK, None, converters, ndmin=1, encoding="utf-8")
    except ValueError:
        return None
    records = np.empty(len(table), record_dtype(slots))
    for index, slot in enumerate(slots):
        if (table[f"count{index}"] != math.prod(slot.shape)).any():
            return None
        records[slot.name] = table[f"values{index}"]  # A uint64 keeps its bits.
    return records


def _id_columns(slots: Sequence[Slot]) -> Iterator[int]:
    """Yield the positions of the words in a line that are integer values."""
    start = 0
    for slot in slots:
        stop = start + 1 + math.prod(slot.shape)
        if slot.dtype == np.int64:
            yield from range(start + 1, stop)
        start = stop


def _parse_one_by_one(lines: Sequence[bytes], slots: Sequence[Slot]) -> Any:
    samples = []
    for index, line in enumerate(lines):
        words = line.removeprefix(codecs.BOM_UTF8).partition(ORIGIN_MARK.encode())[0].split()
        if not words:
            continue
        try:
            samples.append(_parse_line([word.decode(errors="replace") for word in words], slots))
        except ValueError as error:
            raise MalformedLine(index, str(error)) from None
    return np.array(samples, record_dtype(slots))


def _parse_line(words: list[str], slots: Sequence[Slot]) -> tuple[Any, ...]:
    sample = []
    for slot in slots:
        width = math.prod(slot.shape)
        if not words:
            raise ValueError(f"the sample ends before the slot {slot.name!r}")
        count, texts, words = words[0], words[1 : 1 + width], words[1 + width :]
        if not count.isdecimal():
            raise ValueError(f"the slot {slot.name!r} must begin with a count, not {_quote(count)}")
        if int(count) != width:
            raise ValueError(
                f"the slot {slot.name!r} has {counted(int(count), 'value')}, "
                f"but its variable takes {width}"
            )
        if len(texts) < width:
            raise ValueError(f"the sample ends within the slot {slot.name!r}")
        values = np.array([_value(text, slot) for text in texts], slot.dtype)
        sample.append(values.reshape(slot.shape)[()])
    if words:
        raise ValueError(f"the sample goes on after its last slot, {slots[-1].name!r}")
    return tuple(sample)


def _value(text: str, slot: Slot) -> Any:
    if slot.dtype is object:
        return text
    try:
        if slot.dtype == np.int64:
            return _as_id(text)
        return float(text)
    except ValueError:
        raise ValueError(f"the slot {slot.name!r} takes {slot.dtype}, not {_quote(text)}") from None


def _as_id(text: str) -> int:
    """Return the int64 that has the bits of a signed or an unsigned number."""
    number = int(text)
    if not -(2**63) <= number < 2**64:
        raise ValueError("an id has 64 bits")
    if number >= 2**63:
        return number - 2**64
    return number


def _quote(word: str) -> str:
    return repr(shortened(word, 40))
