"""Base classes for the programs that turn lines of raw data into the slot format."""

import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from oarlock.errors import Error
from oarlock.fleet.data.slots import ORIGIN_MARK

# A dataset sets this for its pipe command, to the inode of the pipe that it reads, a colon, and
# the path of the command's file.
READER_VARIABLE = "OARLOCK_READER"
_LINES_PER_WRITE = 256  # Under the launcher, stdout has no buffer of its own.

Sample = Any  # pairs of a slot's name and a list of its values


class MultiSlotDataGenerator:
    """A subclass defines `generate_sample`, and its program calls `run_from_stdin`."""

    batch_size_ = 32

    def generate_sample(self, line: Any) -> Callable[[], Iterable[Sample]]:
        """Return a function that yields the samples for one line of input.

        A sample is like `[("label", [1]), ("ids", [7, 9])]`, in the order of the dataset's
        variables. None is skipped.
        """
        raise NotImplementedError(f"{type(self).__name__} must define generate_sample(self, line)")

    def generate_batch(self, samples: list[Sample]) -> Callable[[], Iterable[Sample]]:
        """Return a function that yields these samples. A subclass may change them together."""
        return lambda: iter(samples)

    def set_batch(self, batch_size: int) -> None:
        """Choose how many samples `generate_batch` gets at once."""
        self.batch_size_ = batch_size

    def run_from_stdin(self) -> None:
        """Print the samples for all lines of the standard input."""
        _Printer(self).run(map(_without_windows_marks, sys.stdin))

    def run_from_memory(self) -> None:
        """Print the samples of `generate_sample(None)`."""
        _Printer(self).run([None])


class MultiSlotStringDataGenerator(MultiSlotDataGenerator):
    """Paddle has this class for values that are text already. Here both classes take either."""


def _without_windows_marks(line: str) -> str:
    """Drop a byte order mark and a carriage return, which would become parts of fields."""
    line = line.removeprefix("\ufeff")
    if line.endswith("\r\n"):
        return line[:-2] + "\n"
    return line


class _Printer:
    """Runs a generator, and keeps track of the lines of input that each sample comes from."""

    def __init__(self, generator: MultiSlotDataGenerator) -> None:
        self._generator = generator
        self._names: tuple[str, ...] | None = None  # those of the first sample's slots
        self._origin = ""  # the lines that are being worked on, such as "7" or "1-32"
        pipe, _, path = os.environ.get(READER_VARIABLE, "").partition(":")
        self._path = path or "the input"
        # Only the dataset knows the mark, so no other program in a pipeline may get it.
        self._marks_origins = bool(pipe) and pipe == str(os.fstat(1).st_ino)

    def run(self, lines: Iterable[Any]) -> None:
        samples = self._samples(lines)
        if type(self._generator).generate_batch is not MultiSlotDataGenerator.generate_batch:
            samples = self._through_batches(samples)
        texts = map(self._format, samples)
        while text := self._join_some(texts):
            sys.stdout.write(text)
        sys.stdout.flush()

    def _join_some(self, texts: Iterator[str]) -> str:
        try:
            return "".join(itertools.islice(texts, _LINES_PER_WRITE))
        except Exception as error:
            located = Error(f"{self._path}, line {self._origin}: {type(error).__name__}: {error}")
            # The dataset quotes only the end of stderr, which should show the user's own code.
            raise located.with_traceback(error.__traceback__) from error.__cause__

    def _samples(self, lines: Iterable[Any]) -> Iterator[Sample]:
        unread = iter(lines)
        for number in itertools.count(1):
            self._origin = str(number)
            try:
                line = next(unread)
            except StopIteration:
                return
            except UnicodeDecodeError as error:  # Python decodes many lines ahead.
                self._origin = str(number + error.object.count(b"\n", 0, error.start))
                raise
            for sample in self._generator.generate_sample(line)():
                if sample is not None:
                    yield sample
                    self._origin = str(number)

    def _through_batches(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        for first in samples:
            first_line = last_line = self._origin
            batch = [first]
            for sample in itertools.islice(samples, self._generator.batch_size_ - 1):
                batch.append(sample)
                last_line = self._origin
            self._origin = f"{first_line}-{last_line}"
            yield from self._generator.generate_batch(batch)()

    def _format(self, sample: Sample) -> str:
        try:
            names, slots = zip(*sample, strict=True)
            counts = tuple(map(len, slots))
        except (TypeError, ValueError):
            raise TypeError(
                f"a sample is like [('label', [1]), ('ids', [7, 9])], not {sample!r:.200}"
            ) from None
        if self._names is None:
            self._names = names
        if names != self._names:
            raise ValueError(f"the sample has the slots {names}, and the first had {self._names}")
        if 0 in counts:
            raise ValueError(f"the slot {names[counts.index(0)]!r} is empty; pad it")
        text = _template(counts) % tuple(itertools.chain.from_iterable(slots))
        if self._marks_origins:
            return f"{text}{ORIGIN_MARK}{self._origin}\n"
        return f"{text}\n"


@functools.lru_cache(maxsize=256)
def _template(counts: tuple[int, ...]) -> str:
    """Return "1 %s 2 %s %s" for (1, 2). Filling that in is the quickest way to write a line."""
    return " ".join(f"{count}{' %s' * count}" for count in counts)
