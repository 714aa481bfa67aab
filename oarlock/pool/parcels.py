"""Packs a call for a pool's ranks, and unpacks it there. spawn's pickling does most of that.

A small call travels in its message. A large one is written to a file in memory, once for each host.
The ranks map that file privately, so an array's pages are copied only when a rank writes to them.
"""

import builtins
import contextlib
import io
import itertools
import mmap
import os
import pickle
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from cloudpickle import cloudpickle

from oarlock import linux
from oarlock.launcher.description import register_sources
from oarlock.launcher.spawn import pickling, sharing
from oarlock.launcher.spawn.reducers import Unsendable
from oarlock.pool import variables

# These are in bytes.
_LARGE = 64 << 10  # A message of this size still fits into a socket, so sending it never waits.
_MAPPED = 4 << 20  # A mapping holds a descriptor, so smaller files are read instead.
_ALIGNMENT = 64


class Parcel(NamedTuple):
    """A packed call. It is either `data`, or pieces with these `sizes` in a `file`."""

    data: bytes
    file: io.FileIO | None
    sizes: list[int]
    classes: list[type]  # These are the originals, for which a result may hold only a number.
    sources: dict[str, list[str]]


class _Label(NamedTuple):
    """What follows a call in its pickle."""

    class_numbers: list[int]  # These are of the classes among the call's definitions, in order.
    living_classes: list[int]  # These are of the Parcel's classes.
    sources: dict[str, list[str]]


class Buffers(list[memoryview]):
    """Collects the large buffers that a pickler meets, which then stay out of its pickle."""

    def __call__(self, buffer: pickle.PickleBuffer) -> bool:
        if memoryview(buffer).nbytes < _LARGE:
            return True
        self.append(buffer.raw())
        return False


class Packer:
    """The caller's side. It numbers the classes that it sends, and never keeps one alive."""

    def __init__(self) -> None:
        self._numbers: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()
        self._counter = itertools.count()

    def pack(self, call: pickling.Call, sources: dict[str, list[str]] | None = None) -> Parcel:
        """Raises TypeError, which names the part that cannot be sent."""
        stream = io.BytesIO()
        # The rank needs the path before it can unpickle anything else.
        pickle.dump([entry for entry in sys.path if isinstance(entry, str)], stream)
        buffers = Buffers()
        pickler = _Pickler(stream, _Reducers(), buffers)
        try:
            pickler.write(tuple(call))
        except Exception as error:
            parts = call.parts()
            if call.func is variables.push:
                parts = dict(call.kwargs)
            pickling.name_the_culprit(error, parts, _Reducers)
            raise
        sent = [self._number(item) for item in pickler.definitions if isinstance(item, type)]
        living = dict(self._numbers)
        sources = pickler.sources | (sources or {})
        pickle.dump(tuple(_Label(sent, list(living.values()), sources)), stream)
        if not buffers and stream.tell() < _LARGE:
            return Parcel(stream.getvalue(), None, [], list(living), sources)
        pieces = [stream.getbuffer(), *buffers]
        return Parcel(b"", write_file(pieces), list(map(len, pieces)), list(living), sources)

    def _number(self, kind: type) -> int:
        return self._numbers.setdefault(kind, next(self._counter))


class _Reducers(sharing.SharingReducers):
    """The caller could not tell for how long a pool's ranks need a lock or a pipe of its own."""

    def __init__(self) -> None:
        super().__init__(local=False)

    def _check_local(self) -> None:
        raise Unsendable(
            "a pool's ranks get copies, and share nothing with the caller",
            "pass a copy of its data, or use spawn()",
        )

    def _reduce_typed_storage(self, storage: Any) -> Any:
        return NotImplemented

    _reduce_storage = _reduce_typed_storage


class _Pickler(pickling.Outbound):
    """Has a function look in the rank's namespace for the globals that the caller lacks."""

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if isinstance(obj, FunctionType) and reduced is not NotImplemented:
            names = cloudpickle._extract_code_globals(obj.__code__)
            if not all(name in obj.__globals__ or name in vars(builtins) for name in names):
                return _make_function, *reduced[1:]
        return reduced


class _BuiltinsOrNamespace(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        return variables.namespace()[name]


def _make_function(code: Any, scope: dict[str, Any], *rest: Any) -> FunctionType:
    scope["__builtins__"] = _BuiltinsOrNamespace(vars(builtins))
    return FunctionType(code, scope, *rest)


def write_file(pieces: Sequence[Any]) -> io.FileIO:
    """Return a file in memory with these pieces, each of which is aligned as an array needs."""
    file = io.FileIO(linux.anonymous_memory(), "r+")
    try:
        for start, piece in zip(_starts(list(map(len, pieces))), pieces, strict=False):
            rest = memoryview(piece)
            while rest:
                count = os.pwrite(file.fileno(), rest, start)
                start += count
                rest = rest[count:]
    except BaseException:
        file.close()
        raise
    return file


def read_file(path: str, sizes: list[int]) -> list[memoryview]:
    """Return this process's own copy of each piece."""
    with open(path, "rb") as file:
        if sum(sizes) < _MAPPED:
            whole = memoryview(bytearray(file.read()))
        else:
            whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return [whole[start : start + size] for start, size in zip(_starts(sizes), sizes, strict=False)]


def _starts(sizes: list[int]) -> Iterator[int]:
    return itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)


class Unpacker:
    """A rank's side. After `unpack`, `originals` has what stands for the Parcel's classes here."""

    def __init__(self) -> None:
        self.originals: list[type | None] = []
        self._classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
        self._published: dict[str, weakref.ref[Any]] = {}
        self._path = list(sys.path)

    @contextlib.contextmanager
    def unpack(self, pieces: Sequence[Any]) -> Iterator[pickling.Call]:
        """Yield the call. The globals that it assigns in the block go into the namespace."""
        self.originals = []
        stream = io.BytesIO(pieces[0])
        self._follow_path(pickle.load(stream))
        unpickler = _Unpickler(stream, buffers=pieces[1:])
        call = pickling.Call(*unpickler.load())
        definitions, _ = unpickler.load()
        label = _Label(*pickle.load(stream))
        register_sources(label.sources)
        classes = [item for item in definitions if isinstance(item, type)]
        self._classes.update(zip(label.class_numbers, classes, strict=True))
        self.originals = [self._classes.get(number) for number in label.living_classes]
        self._publish(definitions)

        functions = [item for item in definitions if isinstance(item, FunctionType)]
        for function in functions:
            # cloudpickle has put the usual ones back, and nested functions would get those.
            if isinstance(function.__builtins__, _BuiltinsOrNamespace):  # type: ignore[attr-defined]
                function.__globals__["__builtins__"] = function.__builtins__  # type: ignore[attr-defined]
        scopes = {id(each.__globals__): each.__globals__ for each in functions}.values()
        before = [dict(scope) for scope in scopes]
        try:
            yield call
        finally:
            for scope, old in zip(scopes, before, strict=True):
                for name, value in list(scope.items()):
                    is_assigned = name not in old or old[name] is not value
                    if is_assigned and not name.startswith("__"):
                        variables.namespace()[name] = value

    def _follow_path(self, path: list[str]) -> None:
        """Add what the caller has added to its sys.path, and keep what this rank has."""
        if path != self._path:
            for index, entry in enumerate(path):
                if entry not in self._path and os.path.abspath(entry) not in sys.path:
                    sys.path.insert(index, entry)
            self._path = path

    def _publish(self, definitions: list[Any]) -> None:
        """Put the caller's definitions where plain pickle, as in torch.save, looks them up.

        One takes the place of an earlier version, but not of a variable that the user has set.
        """
        namespace = variables.namespace()
        for item in definitions:
            name = getattr(item, "__qualname__", "")
            if getattr(item, "__module__", "") != "__main__" or not name.isidentifier():
                continue
            earlier = self._published.get(name)
            if name not in namespace or (earlier and earlier() is namespace[name]):
                namespace[name] = item
                self._published[name] = weakref.ref(item)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is cloudpickle._class_setstate:
            return _fill_in_class
        return found


def _fill_in_class(kind: type, state: Any) -> None:
    """Leave alone a class that this rank has defined, and of which the caller has only a copy."""
    namespace = variables.namespace()
    methods = [item for item in vars(kind).values() if isinstance(item, FunctionType)]
    if not any(method.__globals__ is namespace for method in methods):
        cloudpickle._class_setstate(kind, state)
