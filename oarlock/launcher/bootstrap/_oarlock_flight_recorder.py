"""A source of calls for `_oarlock_watch.py`: PyTorch's Flight Recorder.

That recorder keeps the last 2,000 calls of Gloo and of NCCL, including those that C++ code such as
DDP makes. Its interfaces are private. Reading its counters takes microseconds.
Reading its calls takes about 30 ms with the GIL held, because it always gives all of them.
"""

import _thread
import collections
import contextlib
import functools
import gc
import json
import operator
import os
import pickle
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from oarlock.launcher.bootstrap._oarlock_watch import Call, Watcher

OLDEST_VERSION = (2, 9)
_ON_BY_DEFAULT = (2, 13)  # The recorder is known to be on from this version. In 2.9 it is off.
# Each backend has a recorder of its own, which these functions read as a pickle or as JSON.
_READERS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
_RELAXED_CAPTURE = 2  # This is CUDA's CU_STREAM_CAPTURE_MODE_RELAXED.


def install(watcher: "Watcher", c10d: "Any") -> None:
    """Begin to watch when PyTorch makes a group. `c10d` is its extension module."""
    version = tuple(map(int, sys.modules["torch.version"].__version__.split(".")[:2]))
    if version < OLDEST_VERSION:
        raise RuntimeError(f"PyTorch {version} is too old to be watched")
    # The recorder reads its size when it is first used. That variable also has an older name.
    if version < _ON_BY_DEFAULT and "TORCH_NCCL_TRACE_BUFFER_SIZE" not in os.environ:
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")
    groups = _Groups()
    recorders = {backend: _Recorder(c10d, backend, groups) for backend in _READERS}
    register = c10d._register_process_group

    def register_and_watch(name: str, group: "Any") -> None:
        register(name, group)
        with contextlib.suppress(Exception):
            for backend in groups.add(name, group):
                recorders[backend].count()  # This raises if PyTorch has no such recorder.
                watcher.add(recorders[backend])
                watcher.delay_aborts("nccl" not in groups.backends)

    c10d._register_process_group = register_and_watch
    # With --preload, PyTorch's Python module has already taken the function.
    module = sys.modules.get("torch.distributed.distributed_c10d")
    if module is not None:
        vars(module)["_register_process_group"] = register_and_watch


class _Groups:
    """Gives each process group a key that is the same on all of its ranks.

    PyTorch's own names begin anew after `destroy_process_group`.
    """

    def __init__(self) -> None:
        self.backends: set[str] = set()
        self._generation = ""
        self._worlds = 0  # So many default groups were made in that generation.
        self._world_is_the_job = False
        # Each name has a list of the times at which it was given, with the key and the ranks.
        self._by_name: dict[str, list[tuple[int, str, list[int]]]] = collections.defaultdict(list)

    def add(self, name: str, group: "Any") -> "list[str]":
        """Return the backends of a new group whose calls can be watched."""
        if group.group_desc == "default_pg":
            # Ranks that form their groups anew may not all have made the same ones before.
            c10d = sys.modules["torch._C._distributed_c10d"]
            generation = getattr(c10d, "_oarlock_generation", "")
            if generation != self._generation:
                self._generation = generation
                self._worlds = 0
            self._worlds += 1
            # A script may number its ranks in a way of its own, or form several worlds.
            place = str(group.rank()), str(group.size())
            self._world_is_the_job = place == (os.environ["RANK"], os.environ["WORLD_SIZE"])
        backends = [group._get_backend(device) for device in group._device_types]
        backends = [each for each in backends if each.name() in _READERS]
        self.backends.update(each.name() for each in backends)
        key = ""
        ranks = []
        if backends and self._world_is_the_job and group.size() > 1:
            prefix = f"{self._generation}{self._worlds}/{name}/"
            key = prefix + str(sum(each[1].startswith(prefix) for each in self._by_name[name]))
            ranks = list(backends[0].options.global_ranks_in_group)
            if group.size() != (len(ranks) or int(os.environ["WORLD_SIZE"])):
                key = ""
        self._by_name[name].append((time.time_ns(), key, ranks))
        if not key:
            return []
        return [each.name() for each in backends]

    def forget(self) -> None:
        self._worlds = 0
        self._by_name.clear()

    def find(self, name: str, when: int) -> "tuple[str, list[int]]":
        """Return the key and the ranks of the group that had a name. An empty key means none."""
        for made_at, key, ranks in reversed(self._by_name.get(name, [])):
            if made_at <= when:
                return key, ranks
        return "", []


class _Recorder:
    """`Source` in `_oarlock_watch.py` describes the public fields and methods."""

    def __init__(self, c10d: "Any", backend: str, groups: _Groups) -> None:
        self.groups: dict[str, list[int]] = {}
        self.unfinished: list[Call] = []
        self.has_lost_calls = False
        self.has_messages = False
        self._c10d = c10d
        self._backend = backend
        self._all_groups = groups
        # These are the groups' keys by the recorder's own ids, which differ from rank to rank.
        self._keys: dict[int, str] = {}
        self._last_id = -1
        self._last_numbers: dict[str, int] = {}
        self._messages: dict[str, int] = {}

    def count(self) -> "tuple[int, int]":
        read_json = getattr(self._c10d, _READERS[self._backend] + "_json")
        started = ended = 0
        for status in json.loads(read_json(False, False))["pg_status"].values():
            # These are -1 before the first call, whose number is 0 or 1, depending on the version.
            started += int(status["last_enqueued_collective"]) + 1
            ended += int(status["last_completed_collective"]) + 1
        return started, ended

    def read(self) -> "list[Call]":
        # With TORCH_NCCL_BLOCKING_WAIT no call is counted, and none is ever marked as ended.
        if self.count()[0] == 0:
            return []
        entries = self._entries(with_stacks=False)
        if entries and entries[-1]["record_id"] < self._last_id:  # The script has reset it.
            self._last_id = -1
        new = [entry for entry in entries if entry["record_id"] > self._last_id]
        self.has_lost_calls = bool(new) and new[0]["record_id"] > self._last_id + 1
        self.has_messages = False
        calls = []
        for entry in new:
            self._last_id = entry["record_id"]
            key = self._key_of(entry)
            self._look_for_messages(key, entry)
            # NCCL has several entries for calls that were coalesced. The first stands for all.
            number = entry["collective_seq_id"]
            if key and _is_collective(entry) and number > self._last_numbers.get(key, 0):
                self._last_numbers[key] = number
                calls.append(_as_call(key, entry))
        self.unfinished = self._find_unfinished(entries)
        return calls

    def stacks(self) -> "dict[tuple[str, int], list[tuple[str, int]]]":
        with _without_lazy_imports():
            entries = self._entries(with_stacks=True)
        return {
            (self._key_of(entry), entry["collective_seq_id"]): [
                (frame["filename"], frame["line"]) for frame in entry["frames"]
            ]
            for entry in reversed(entries)
            if _is_collective(entry)
        }

    def forget(self) -> None:
        """The recorder still has the old calls, but their groups no longer have a key."""
        self.groups = {}
        self.unfinished = []
        self._all_groups.forget()
        self._keys = {}
        self._last_numbers = {}
        self._messages = {}

    def _entries(self, with_stacks: bool) -> "list[dict[str, Any]]":
        if self._backend == "nccl":
            _allow_queries_during_capture()
        data = getattr(self._c10d, _READERS[self._backend])(True, with_stacks, False)
        return list(_unpickle_without_collector(data).get("entries", []))

    def _key_of(self, entry: "dict[str, Any]") -> str:
        if entry["pg_id"] not in self._keys:
            key, ranks = self._all_groups.find(entry["process_group"][0], entry["time_created_ns"])
            if key:
                key = f"{self._backend} {key}"
                self.groups[key] = ranks
            self._keys[entry["pg_id"]] = key
        return self._keys[entry["pg_id"]]

    def _look_for_messages(self, key: str, entry: "dict[str, Any]") -> None:
        if entry["is_p2p"]:
            self.has_messages = True
        # In older versions Gloo records no send or recv, but counts them as operations.
        messages = entry["op_id"] - entry["collective_seq_id"]
        if self._backend == "gloo" and messages > self._messages.get(key, 0):
            self._messages[key] = messages
            self.has_messages = True

    def _find_unfinished(self, entries: "list[dict[str, Any]]") -> "list[Call]":
        unfinished = []
        caught_up = set()
        for entry in reversed(entries):
            if entry["retired"] or entry["state"] == "completed":
                # NCCL finishes a group's calls in order, and never marks those it has coalesced.
                if self._backend == "nccl":
                    caught_up.add(entry["pg_id"])
            elif entry["pg_id"] not in caught_up and self._key_of(entry) and _is_collective(entry):
                unfinished.append(_as_call(self._key_of(entry), entry))
        return unfinished


def _is_collective(entry: "dict[str, Any]") -> bool:
    return not entry["is_p2p"] and entry["profiling_name"] != "nccl:coalesced"


def _as_call(key: str, entry: "dict[str, Any]") -> "Call":
    dtypes = entry["input_dtypes"] or entry["output_dtypes"] or [""]
    inputs = tuple(map(tuple, entry["input_sizes"]))
    outputs = tuple(map(tuple, entry["output_sizes"]))
    kind = entry["profiling_name"], dtypes[0], inputs, outputs
    return key, entry["collective_seq_id"], kind, entry["time_created_ns"] / 1e9, None


def _unpickle_without_collector(data: bytes) -> "Any":
    """So many new objects would set off the garbage collector again and again.

    In the end that would make it go through all of the script's objects.
    """
    if not gc.isenabled():
        return pickle.loads(data)
    # Other threads can run only between Python's own instructions, and `map` runs none. So the
    # script never finds the collector off, and never forks a worker in that state.
    steps = gc.disable, functools.partial(pickle.loads, data), gc.enable
    try:
        _, loaded, _ = map(operator.methodcaller("__call__"), steps)
    except Exception:
        gc.enable()
        raise
    return loaded


@contextlib.contextmanager
def _without_lazy_imports() -> "Iterator[None]":
    """Keep this thread from importing the modules that PyTorch loads on their first use.

    PyTorch looks for `torch._inductor` when it writes out stacks. That import would take seconds,
    and could meet the script's own imports halfway.
    """
    names = vars(sys.modules["torch"])
    find_lazily = names["__getattr__"]
    this_thread = _thread.get_ident()

    def find_for_other_threads(name: str) -> "Any":
        if _thread.get_ident() == this_thread:
            raise AttributeError(name)
        return find_lazily(name)

    names["__getattr__"] = find_for_other_threads
    try:
        yield
    finally:
        names["__getattr__"] = find_lazily


def _allow_queries_during_capture() -> None:
    """Reading NCCL's recorder queries CUDA events, which by default spoils a graph's capture.

    The mode that is set here belongs to the calling thread alone.
    """
    import ctypes

    mode = ctypes.c_int(_RELAXED_CAPTURE)
    ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
