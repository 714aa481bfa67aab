"""Pickles the work for the ranks, and what they send back.

Classes and functions that ranks cannot import, such as those of a notebook, travel by value. On
the way back they are only numbered: a returned copy would overwrite the caller's own class.
"""

import contextlib
import functools
import io
import linecache
import marshal
import os
import pickle
import sys
import threading
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any, NewType

import cloudpickle

from oarlock.launcher.preload.reads import is_users

_shipping = threading.RLock()  # cloudpickle's list of modules that go by value is global


class Outbound(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []  # all that went by value
        self.sources: dict[str, list[str]] = {}
        self._by_value = {"__main__": True}
        self._registrations = contextlib.ExitStack()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):  # cloudpickle would drop the file's name
            name = obj.co_filename
            if not os.path.exists(name) and (lines := linecache.getlines(name)):
                self.sources[name] = lines
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, functools.cached_property):  # it may hold a lock
            return type(obj), (obj.func,), obj.attrname, None, None, _name_property
        if isinstance(obj, ModuleType):
            self._goes_by_value(obj.__name__)
        elif isinstance(obj, FunctionType | type):
            self._goes_by_value(obj.__module__)
        elif callable(obj) and self._goes_by_value(getattr(obj, "__dict__", {}).get("__module__")):
            return _reduce_wrapper(obj)
        reduced = super().reducer_override(obj)
        if reduced is not NotImplemented:
            self.definitions.append(obj)
        return reduced

    def ship(self, func: Any, args: Sequence[Any]) -> None:
        with _shipping, self._registrations:
            try:
                self.dump((func, args))
            except Exception as error:
                name = getattr(func, "__name__", "func")
                raise TypeError(
                    f"{find_unpicklable({name: func, 'args': args})} cannot be sent to the ranks "
                    f"({error}); create it inside the function instead"
                ) from error
            self.dump(list(self.definitions))

    def try_out(self, value: Any) -> None:
        with _shipping, self._registrations:
            self.dump(value)

    def _goes_by_value(self, name: object) -> bool:
        if not isinstance(name, str):
            return False
        if name not in self._by_value:
            module = sys.modules.get(name)
            self._by_value[name] = name in cloudpickle.list_registry_pickle_by_value()
            ordinary = type(module) is ModuleType and module.__name__ == name
            if module and ordinary and not self._by_value[name] and not _is_importable(module):
                self._by_value[name] = True
                cloudpickle.register_pickle_by_value(module)
                self._registrations.callback(cloudpickle.unregister_pickle_by_value, module)
        return self._by_value[name]


def _reduce_wrapper(wrapper: Any) -> Any:
    """What a decorator returned may want to be looked up by name, which a rank cannot do."""
    if hasattr(wrapper, "cache_parameters"):
        return _cached, (wrapper.__wrapped__, wrapper.cache_parameters())
    if isinstance(wrapper, NewType):
        return NewType, (wrapper.__name__, wrapper.__supertype__)
    if isinstance(name := wrapper.__reduce_ex__(pickle.HIGHEST_PROTOCOL), str):
        raise pickle.PicklingError(f"{name} only pickles by name, and ranks cannot import it")
    return NotImplemented


def unship(file: IO[bytes], main: ModuleType) -> tuple[Any, Sequence[Any], list[Any]]:
    """The function, its arguments and the definitions, of which `main` gets those of __main__."""
    unpickler = pickle.Unpickler(file)
    func, args = unpickler.load()
    definitions = unpickler.load()
    # Plain pickle, as in torch.save, looks classes up by name.
    for item in definitions:
        if item.__module__ == "__main__" and item.__qualname__.isidentifier():
            vars(main).setdefault(item.__qualname__, item)
    return func, args, definitions


def definition(number: int) -> Any:
    """Stands in a pickle for the caller's own class or function. `receive` resolves it."""
    raise pickle.UnpicklingError("only the job that sent a definition can resolve it")


def send_back(value: Any, file: IO[bytes], definitions: Sequence[Any]) -> None:
    numbers = {id(item): number for number, item in enumerate(definitions)}

    class Inbound(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            if id(obj) in numbers:
                return definition, (numbers[id(obj)],)
            return super().reducer_override(obj)

    Inbound(file).dump(value)


def receive(file: IO[bytes], definitions: Sequence[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return definitions.__getitem__ if found is definition else found

    return Unpickler(file).load()


def describe_error(error: BaseException, definitions: Sequence[Any]) -> tuple[str, list[bytes]]:
    """Its text, and a pickle for each way of rebuilding it that can be pickled."""
    attributes = {name: value for name, value in vars(error).items() if _can_pickle(value)}
    args = error.args if _can_pickle(error.args) else (str(error),)
    pickles = []
    for form in error, (type(error), args, attributes):
        with contextlib.suppress(Exception):
            send_back(form, buffer := io.BytesIO(), definitions)
            pickles.append(buffer.getvalue())
    return str(error), pickles


def rebuild_error(
    text: str, pickles: list[bytes], definitions: Sequence[Any]
) -> BaseException | None:
    """Pickle calls the constructor with `args`, which fails or garbles if it takes other things."""
    rebuilt = None
    for data in pickles:
        with contextlib.suppress(Exception):
            form = receive(io.BytesIO(data), definitions)
            if isinstance(form, tuple):
                kind, args, attributes = form
                form = kind.__new__(kind)
                form.args = args
                vars(form).update(attributes)
            rebuilt = form
            if str(rebuilt) == text:
                break
    return rebuilt


def find_unpicklable(roots: dict[str, Any]) -> str:
    """Follows what cannot be pickled down to the smallest such thing, and says where that is."""
    where, found, seen = "something", None, set()
    parts = iter(roots.items())
    for _ in range(50):
        bad = (part for part in parts if id(part[1]) not in seen and not _can_pickle(part[1]))
        if not (part := next(bad, None)):
            break
        where, found = part
        seen.add(id(found))
        # The user can do nothing about what a library's function has captured.
        library = getattr(found, "__globals__", {}).get("__file__")
        parts = iter(()) if library and not is_users(library) else _parts(where, found)
    return f"{where}, a {type(found).__name__},"


def _parts(where: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        captured = {
            name: value.__globals__[name]
            for name in _names(value.__code__)
            if name in value.__globals__
        }
        for name, cell in cells:
            with contextlib.suppress(ValueError):  # not assigned yet
                captured[name] = cell.cell_contents
        yield from (
            (f"{value.__qualname__}'s variable {name}", item) for name, item in captured.items()
        )
        defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        yield from ((f"a default of {value.__qualname__}", item) for item in defaults)
    elif isinstance(value, dict):
        yield from ((f"{where}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"{where}[{index}]", item) for index, item in enumerate(value))
    else:
        members = dict(getattr(value, "__dict__", {}))
        members |= {
            n: getattr(value, n, None) for n in ("__self__", "__func__", "func", "args", "keywords")
        }
        yield from (
            (f"{where}.{name}", item)
            for name, item in members.items()
            if name not in ("__dict__", "__weakref__", "_abc_impl")
        )
        yield type(value).__name__, type(value)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _can_pickle(value: Any) -> bool:
    try:
        with open(os.devnull, "wb") as nowhere:
            Outbound(nowhere).try_out(value)
    except Exception:
        return False
    return True


def _is_importable(module: ModuleType) -> bool:
    """Whether a rank would find this same file. Some, such as pytest's in its importlib mode, were
    loaded from off the path; and the path or the working directory may have changed since."""
    top = module.__name__.partition(".")[0]
    path = getattr(sys.modules.get(top), "__file__", None)
    for finder in sys.meta_path:
        if spec := hasattr(finder, "find_spec") and finder.find_spec(top, None):
            files = path, spec.origin if spec.has_location else None
            return None in files or len({os.path.realpath(str(file)) for file in files}) == 1
    return not str(getattr(module, "__file__", "")).endswith(".py")


def _cached(func: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(func)


def _name_property(member: Any, name: str) -> None:
    member.attrname = name
