"""Opens a parcel on a pool's rank. packing.py describes what is in it."""

import builtins
import io
import marshal
import pickle
import sys
import weakref
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any

from cloudpickle import cloudpickle

from oarlock.launcher.description import register_sources
from oarlock.launcher.spawn import pickling
from oarlock.pool import variables


class _BuiltinsOrNamespace(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        return variables.namespace()[name]


def make_function(code: CodeType, scope: dict[str, Any], *rest: Any) -> FunctionType:
    """Make a function that looks in the namespace for the globals that it finds nowhere else."""
    scope["__builtins__"] = _BuiltinsOrNamespace(vars(builtins))
    return FunctionType(code, scope, *rest)


class Unpacker:
    """After `unpack`, `originals` has what stands for the Parcel's classes here."""

    def __init__(self) -> None:
        self.originals: list[type | None] = []
        self._classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
        self._published: dict[str, weakref.ref[Any]] = {}
        # These are the globals of the call's functions, each with a copy from before the call.
        self._scopes: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def unpack(self, pieces: Sequence[Any]) -> pickling.Call:
        self.originals = []
        stream = io.BytesIO(pieces[0])
        added_path, is_plain = pickle.load(stream)
        for index, entry in added_path:
            if entry not in sys.path:
                sys.path.insert(index, entry)
        if is_plain:
            func, args, kwargs, sources, living = pickle.load(stream)
            definitions = []
            if isinstance(func, tuple):
                code, needs_namespace = func
                make = make_function if needs_namespace else FunctionType
                func = make(marshal.loads(code), {"__name__": "__main__"})
                definitions.append(func)
        else:
            unpickler = pickling.Unpickler(
                stream, cloudpickle._class_setstate, _fill_in_class, pieces[1:]
            )
            func, args, kwargs = unpickler.load()
            definitions, _ = unpickler.load()
            sources, numbers, living = pickle.load(stream)
            classes = [item for item in definitions if isinstance(item, type)]
            self._classes.update(zip(numbers, classes, strict=True))
        if sources:
            register_sources(sources)
        self.originals = list(map(self._classes.get, living))
        self._adopt(definitions)
        return pickling.Call(func, args, kwargs)

    def keep_assignments(self) -> None:
        """After the call, put the globals that it has assigned into the namespace."""
        while self._scopes:
            scope, before = self._scopes.pop()
            for name, value in list(scope.items()):
                is_assigned = name not in before or before[name] is not value
                if is_assigned and not name.startswith("__"):
                    variables.namespace()[name] = value

    def _adopt(self, definitions: list[Any]) -> None:
        scopes = {}
        for item in definitions:
            self._publish(item)
            if isinstance(item, FunctionType):
                scopes[id(item.__globals__)] = item.__globals__
                # cloudpickle has put the usual ones back, and nested functions would get those.
                own = item.__builtins__  # type: ignore[attr-defined, unused-ignore]
                if isinstance(own, _BuiltinsOrNamespace):
                    item.__globals__["__builtins__"] = own
        self._scopes = [(scope, dict(scope)) for scope in scopes.values()]

    def _publish(self, definition: Any) -> None:
        """Put one of the caller's definitions where plain pickle, as in torch.save, looks for it.

        It takes the place of an earlier version, but not of a variable that the user has set.
        """
        name = getattr(definition, "__qualname__", "")
        if getattr(definition, "__module__", "") != "__main__" or not name.isidentifier():
            return
        namespace = variables.namespace()
        earlier = self._published.get(name)
        if name not in namespace or (earlier and earlier() is namespace[name]):
            namespace[name] = definition
            self._published[name] = weakref.ref(definition)


def _fill_in_class(kind: type, state: Any) -> None:
    """Leave alone a class that this rank has defined, and of which the caller has only a copy."""
    namespace = variables.namespace()
    methods = [item for item in vars(kind).values() if isinstance(item, FunctionType)]
    if not any(method.__globals__ is namespace for method in methods):
        cloudpickle._class_setstate(kind, state)
