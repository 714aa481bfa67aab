"""Packs a call for a pool's ranks. spawn's pickling does most of that.

The first piece of a parcel holds these pickles, and any further pieces are their large buffers:

1. What the caller has added to sys.path, which the rank needs first, and whether the call is plain.
2. The call. A *plain* one has only scalars, and a function's name or bare code. Its sources follow.
3. Any other has its definitions next, then its sources and the numbers of classes.
"""

import builtins
import io
import itertools
import marshal
import pickle
import sys
import weakref
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from cloudpickle import cloudpickle

from oarlock import paths
from oarlock.launcher.spawn import pickling, preparation, sharing
from oarlock.launcher.spawn.reducers import Unsendable
from oarlock.pool import parcels, unpacking, variables
from oarlock.pool.parcels import Parcel

Sources = dict[str, list[str]]


class Packer:
    """It numbers the classes that it sends to a job's ranks, and never keeps one alive."""

    def __init__(self) -> None:
        self._numbers: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()
        self._counter = itertools.count()
        self._first_path = preparation.import_path()
        self._path = list(sys.path)
        self._folder = paths.working_folder()  # Relative entries of the path lead from here.
        self._added_path: list[tuple[int, str]] = []
        self._importable: set[ModuleType] = set()  # To find these takes longer than a quick call.

    def pack(self, call: pickling.Call, sources: Sources | None = None) -> Parcel:
        """Raises TypeError, which names the part that cannot be sent."""
        if sys.path != self._path or paths.working_folder() != self._folder:
            self._note_path()
        sources = sources or {}
        living = {}
        if self._numbers:
            living = dict(self._numbers)
        stream = io.BytesIO()
        buffers = parcels.Buffers()
        plain = self._as_plain(call)
        pickle.dump((self._added_path, plain is not None), stream)
        if plain is not None:
            if isinstance(plain, tuple):
                sources = sources | pickling.source_of(call.func.__code__)
            pickle.dump((plain, call.args, call.kwargs, sources, [*living.values()]), stream)
        else:
            pickler = self._write(call, stream, buffers)
            classes = [item for item in pickler.definitions if isinstance(item, type)]
            for kind in classes:
                living[kind] = self._numbers.setdefault(kind, next(self._counter))
            sources = sources | pickler.sources
            pickle.dump((sources, [living[kind] for kind in classes], [*living.values()]), stream)
        if not buffers and stream.tell() < parcels.LARGE:
            return Parcel(stream.getvalue(), None, [], list(living), sources)
        pieces = [stream.getbuffer(), *buffers]
        return Parcel(b"", parcels.write_file(pieces), [*map(len, pieces)], list(living), sources)

    def _note_path(self) -> None:
        self._path = list(sys.path)
        self._folder = paths.working_folder()
        self._importable = set()
        self._added_path = [
            (index, entry)
            for index, entry in enumerate(preparation.import_path())
            if entry not in self._first_path
        ]

    def _as_plain(self, call: pickling.Call) -> Any:
        """If the call is plain, return what stands for its function. Otherwise return None."""
        func, args, kwargs = call
        if not parcels.SCALARS.issuperset(map(type, (*args, *kwargs.values()))):
            return None
        if not isinstance(func, FunctionType | BuiltinFunctionType):
            return None
        module = sys.modules.get(func.__module__)
        goes_by_name = isinstance(func, BuiltinFunctionType) or module in self._importable
        if goes_by_name and getattr(module, func.__qualname__, None) is func:
            return func
        if isinstance(func, FunctionType) and func.__module__ == "__main__" and _is_bare(func):
            return marshal.dumps(func.__code__), _needs_namespace(func)
        return None

    def _write(
        self, call: pickling.Call, stream: io.BytesIO, buffers: parcels.Buffers
    ) -> "_Pickler":
        pickler = _Pickler(stream, _Reducers(), buffers)
        pickler.importable = self._importable
        try:
            pickler.write(tuple(call))
        except Exception as error:
            parts = call.parts()
            if call.func is variables.push:
                parts = dict(call.kwargs)
            pickling.name_the_culprit(error, parts, _Reducers)
            raise
        return pickler


def _is_bare(func: FunctionType) -> bool:
    """Say whether a function is nothing but its code."""
    if func.__closure__ or func.__defaults__ or func.__kwdefaults__ or func.__dict__:
        return False
    return func.__globals__.keys().isdisjoint(cloudpickle._extract_code_globals(func.__code__))


def _needs_namespace(func: FunctionType) -> bool:
    names = cloudpickle._extract_code_globals(func.__code__)
    return not all(name in func.__globals__ or name in vars(builtins) for name in names)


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
        if (
            reduced is not NotImplemented
            and isinstance(obj, FunctionType)
            and _needs_namespace(obj)
        ):
            return unpacking.make_function, *reduced[1:]
        return reduced
