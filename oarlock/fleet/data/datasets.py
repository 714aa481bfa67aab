"""The datasets that `Executor.train_from_dataset` takes, under Paddle's names."""

import contextlib
import os
import pickle
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from oarlock.errors import Error
from oarlock.fleet import api, util
from oarlock.fleet.data import slots
from oarlock.fleet.data.readers import Readers, Source
from oarlock.graph import randomness
from oarlock.graph.program import Variable
from oarlock.text import suggestion
from oarlock.train.io.samplers import checked_count

_DEFAULTS = {
    "batch_size": 1,
    "thread_num": 1,
    "use_var": (),
    "pipe_command": "cat",
    "parse_ins_id": False,
    "parse_content": False,
    # These tune Paddle's own queues, and have no effect here.
    "queue_num": None,
    "fleet_send_batch_size": None,
    "fleet_send_sleep_seconds": None,
}
# oarlock lacks what these settings turn on, so they must keep these values.
_FIXED = {
    "input_type": 0,
    "fs_name": "",
    "fs_ugi": "",
    "download_cmd": "cat",
    "merge_size": -1,
    "fea_eval": False,
}


class _Dataset:
    """Holds the settings and the list of files. A subclass says where the samples come from."""

    def __init__(self) -> None:
        self._settings: dict[str, Any] = dict(_DEFAULTS)
        self.filelist: list[str] = []

    def init(self, **settings: Any) -> None:
        """Choose `use_var`, `pipe_command`, `batch_size`, `thread_num` and any other settings.

        `thread_num` is the number of files that are read at once.
        """
        self._settings = _DEFAULTS | _checked(settings)

    def update_settings(self, **settings: Any) -> None:
        """Change some of the settings of `init`, and keep the others."""
        self._settings |= _checked(settings)

    def set_filelist(self, filelist: Iterable[str | os.PathLike[str]]) -> None:
        """Choose the files. Each trainer reads all that it is given; see `util.get_file_shard`."""
        if isinstance(filelist, str | bytes | os.PathLike):
            raise TypeError("set_filelist needs a list of files")
        self.filelist = [os.fsdecode(path) for path in filelist]

    def _feeds(self, readers: int) -> Generator[dict[str, Any], None, None]:
        """Yield a feed for each batch. `readers` replaces `thread_num` unless it is 0."""
        raise NotImplementedError

    def _slots(self) -> list[slots.Slot]:
        if not self._settings["use_var"]:
            raise Error("the dataset has no variables; call its init(use_var=[...]) first")
        labels = []
        if self._settings["parse_ins_id"]:
            labels.append(slots.Slot("ins_id", object, ()))
        if self._settings["parse_content"]:
            labels.append(slots.Slot("ins_content", object, ()))
        return labels + [slots.slot_for(each) for each in self._settings["use_var"]]

    def _reader_environ(self) -> dict[str, str]:
        """Return the pipe command's variables, with which its `python` is the trainer's own."""
        folders = [os.path.dirname(sys.executable), *os.get_exec_path()]
        return {**os.environ, "PATH": os.pathsep.join(folders)}

    def _start_readers(self, count: int, *, unlimited: bool = False) -> Readers:
        source = Source(self._settings["pipe_command"], self._slots(), self._reader_environ())
        for path in self.filelist:  # A wrong name should not wait for hours of training.
            if not os.path.exists(path) or os.path.isdir(path):
                raise FileNotFoundError(f"the dataset's list has {path!r}, which is not a file")
        count = count or self._settings["thread_num"]
        return Readers(source, self.filelist, count, unlimited=unlimited)

    def _batches(self, chunks: Iterable[Any]) -> Iterator[dict[str, Any]]:
        """Cut arrays of records into feeds. Only the last feed may be smaller than a batch."""
        size = self._settings["batch_size"]
        parts: list[Any] = []
        missing = size
        for chunk in chunks:
            while len(chunk) >= missing:
                yield _as_feed([*parts, chunk[:missing]])
                chunk = chunk[missing:]
                parts = []
                missing = size
            if len(chunk):
                parts.append(chunk)
                missing -= len(chunk)
        if parts:
            yield _as_feed(parts)


class QueueDataset(_Dataset):
    """Reads its files anew in each pass, while the program trains."""

    def _feeds(self, readers: int) -> Generator[dict[str, Any], None, None]:
        with contextlib.closing(self._start_readers(readers)) as running:
            yield from self._batches(running.chunks())


class InMemoryDataset(_Dataset):
    """Reads its files once, and keeps the samples, which can then be shuffled."""

    def __init__(self) -> None:
        super().__init__()
        self._records: Any = None
        self._loading: Readers | None = None

    def load_into_memory(self, is_shuffle: bool = False) -> None:
        """Read the files, and add their samples to any that are in memory already."""
        self.preload_into_memory()
        self.wait_preload_done()
        if is_shuffle:
            self.local_shuffle()

    def preload_into_memory(self, thread_num: int | None = None) -> None:
        """Begin to read the files in the background. `wait_preload_done` must follow."""
        if self._loading is not None:
            raise Error("the dataset is being loaded already; call wait_preload_done() first")
        if thread_num is not None:
            checked_count("thread_num", thread_num)
        self._loading = self._start_readers(thread_num or 0, unlimited=True)

    def wait_preload_done(self) -> None:
        loading = self._loading
        if loading is None:
            raise Error("call preload_into_memory() before wait_preload_done()")
        self._loading = None
        with contextlib.closing(loading):
            earlier = self._records
            if earlier is None:
                earlier = np.empty(0, slots.record_dtype(self._slots()))
            self._records = np.concatenate([earlier, *loading.chunks()])

    def local_shuffle(self) -> None:
        """Put this trainer's samples into a random order, which `train.seed` decides."""
        records = self._loaded()
        self._records = records.take(randomness.generator().permutation(len(records)))

    def global_shuffle(self, fleet: object = None, thread_num: int = 12) -> None:
        """Deal the samples of all trainers out evenly, at random. Every trainer must call this.

        As in Paddle, the shuffle is local unless `fleet` is given. `thread_num` has no effect.
        """
        self.local_shuffle()
        if fleet is None or api.worker_num() == 1:
            return
        util.barrier()
        group = api.current().group()
        # The larger parts would all go to the first trainers if nobody turned their list.
        parts = np.array_split(self._records, group.size)
        parts = parts[group.rank :] + parts[: group.rank]
        blocks = [np.frombuffer(pickle.dumps(part), np.uint8) for part in parts]
        received = group.all_to_all_v(blocks)
        self._records = np.concatenate([pickle.loads(block) for block in received])
        self.local_shuffle()

    def get_memory_data_size(self, fleet: object = None) -> int:
        """Return the number of samples. With `fleet`, all trainers call this and get their sum."""
        count = 0
        if self._records is not None:
            count = len(self._records)
        if fleet is None:
            return count
        return int(util.all_reduce(count))

    get_shuffle_data_size = get_memory_data_size

    def release_memory(self) -> None:
        """Drop the samples, and stop any loading."""
        if self._loading is not None:
            self._loading.close()
        self._loading = None
        self._records = None

    def _loaded(self) -> Any:
        if self._records is None:
            raise Error("the dataset has not been loaded; call its load_into_memory() first")
        return self._records

    def _feeds(self, readers: int) -> Generator[dict[str, Any], None, None]:
        yield from self._batches([self._loaded()])


def _as_feed(parts: Sequence[Any]) -> dict[str, Any]:
    names = parts[0].dtype.names
    return {name: np.concatenate([part[name] for part in parts]) for name in names}


def _checked(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings to keep, or raise an error for one that is wrong."""
    checked = {}
    for name, value in settings.items():
        if name in _FIXED:
            if value != _FIXED[name]:
                raise ValueError(f"oarlock does not provide {name}; leave it {_FIXED[name]!r}")
        elif name not in _DEFAULTS:
            raise TypeError(f"a dataset has no setting {name!r}{suggestion(name, _DEFAULTS)}")
        elif name == "use_var":
            checked[name] = _checked_variables(value)
        else:
            if name in ("batch_size", "thread_num"):
                checked_count(name, value)
            if name == "pipe_command" and not (isinstance(value, str) and value.strip()):
                raise ValueError(f"pipe_command must be a shell command, not {value!r}")
            checked[name] = value
    return checked


def _checked_variables(given: Iterable[Variable]) -> list[Variable]:
    variables = list(given)
    names = [slots.slot_for(each).name for each in variables]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"use_var lists {name!r} twice")
    return variables
