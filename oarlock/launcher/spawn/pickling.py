"""Pickles the function that spawn() sends to the ranks, and what the ranks send back.

Pickle usually stores a class or a function by name. Those that a rank cannot import, such as a
notebook's, are stored by value instead, and are called definitions here. On the way back, a
definition is stored only as its number, because a copy would overwrite the caller's own class.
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
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any, NamedTuple, NewType

import cloudpickle

from oarlock.launcher.preload.frames import is_user_file

_DEEPEST_SEARCH = 50  # levels, in the search for what cannot be pickled
# Methods and partials keep their parts in these attributes, which are not in their __dict__.
_HIDDEN_ATTRIBUTES = ("__self__", "__func__", "func", "args", "keywords")
# Classes have these attributes, which cannot be pickled alone and never need to be.
_IGNORED_ATTRIBUTES = ("__dict__", "__weakref__", "_abc_impl")

# cloudpickle's registry of the modules that go by value is shared by all threads.
_registry_lock = threading.RLock()


class Outbound(cloudpickle.Pickler):  # type: ignore[misc]
    """The pickler for what goes to the ranks."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []  # all that was pickled by value
        self.sources: dict[str, list[str]] = {}  # the lines of code that has no file, by its name
        self._goes_by_value = {"__main__": True}  # by module
        self._registrations = contextlib.ExitStack()

    def ship(self, func: Any, args: Sequence[Any]) -> None:
        """Write the function with its arguments, and then the definitions. `unship` reads both."""
        with _registry_lock, self._registrations:
            try:
                self.dump((func, args))
            except Exception as error:
                name = getattr(func, "__name__", "func")
                culprit = find_unpicklable({name: func, "args": args})
                raise TypeError(
                    f"{culprit} cannot be sent to the ranks ({error}); "
                    "create it inside the function instead"
                ) from error
            self.dump(list(self.definitions))

    def try_out(self, value: Any) -> None:
        """Pickle one value as `ship` would, and let any error through."""
        with _registry_lock, self._registrations:
            self.dump(value)

    def reducer_override(self, obj: Any) -> Any:
        """Return how to pickle an object, or NotImplemented for the usual way."""
        if isinstance(obj, CodeType):
            return self._reduce_code(obj)
        if isinstance(obj, functools.cached_property):
            return _reduce_cached_property(obj)

        if isinstance(obj, ModuleType):
            self._register_if_needed(obj.__name__)
        elif isinstance(obj, FunctionType | type):
            self._register_if_needed(obj.__module__)
        elif callable(obj):
            # A decorator's result has the name of the decorated function's module in its __dict__.
            module_name = getattr(obj, "__dict__", {}).get("__module__")
            if self._register_if_needed(module_name):
                return _reduce_wrapper(obj)

        reduced = super().reducer_override(obj)
        if reduced is not NotImplemented:
            self.definitions.append(obj)
        return reduced

    def _reduce_code(self, code: CodeType) -> Any:
        """Keep the file name, which cloudpickle would drop, and note the source for tracebacks."""
        name = code.co_filename
        if not os.path.exists(name):
            lines = linecache.getlines(name)
            if lines:
                self.sources[name] = lines
        return marshal.loads, (marshal.dumps(code),)

    def _register_if_needed(self, name: object) -> bool:
        """Make a module go by value if ranks cannot import it. Return whether it goes by value."""
        if not isinstance(name, str):
            return False
        if name in self._goes_by_value:
            return self._goes_by_value[name]

        by_value = name in cloudpickle.list_registry_pickle_by_value()  # The user has asked for it.
        module = sys.modules.get(name)
        if not by_value and type(module) is ModuleType and module.__name__ == name:
            by_value = not _is_importable(module)
            if by_value:
                cloudpickle.register_pickle_by_value(module)
                self._registrations.callback(cloudpickle.unregister_pickle_by_value, module)
        self._goes_by_value[name] = by_value
        return by_value


def _is_importable(module: ModuleType) -> bool:
    """Return whether a rank that imports this module would find the same file.

    Some modules were loaded from off the path, as pytest's are in its importlib mode. The path or
    the working directory may also have changed since the import.
    """
    package = module.__name__.partition(".")[0]
    loaded_from = getattr(sys.modules.get(package), "__file__", None)
    for finder in sys.meta_path:
        if not hasattr(finder, "find_spec"):
            continue
        spec = finder.find_spec(package, None)
        if not spec:
            continue
        if loaded_from is None or spec.origin is None or not spec.has_location:
            return True  # There are no two files to compare.
        return os.path.realpath(str(loaded_from)) == os.path.realpath(spec.origin)
    # No finder knows the module. But only one that came from Python source can go by value.
    return not str(getattr(module, "__file__", "")).endswith(".py")


def _reduce_cached_property(member: functools.cached_property[Any]) -> Any:
    """Rebuild a cached property from its function and its name, because it may hold a lock."""
    # Pickle's order is: callable, arguments, state, list items, dict items, setter of the state.
    return type(member), (member.func,), member.attrname, None, None, _name_property


def _name_property(member: Any, name: str) -> None:
    member.attrname = name


def _reduce_wrapper(wrapper: Any) -> Any:
    """Pickle a decorator's result by value. It may ask to go by name, which ranks cannot find."""
    if hasattr(wrapper, "cache_parameters"):
        return _rebuild_lru_cache, (wrapper.__wrapped__, wrapper.cache_parameters())
    if isinstance(wrapper, NewType):
        return NewType, (wrapper.__name__, wrapper.__supertype__)
    reduced = wrapper.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    if isinstance(reduced, str):
        raise pickle.PicklingError(f"{reduced} only pickles by name, and ranks cannot import it")
    return NotImplemented


def _rebuild_lru_cache(func: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(func)


def unship(file: IO[bytes], main: ModuleType) -> tuple[Any, Sequence[Any], list[Any]]:
    """In a rank, read and return the function, its arguments and the definitions.

    The definitions from the caller's __main__ are also put into `main`, because plain pickle, as in
    torch.save, looks classes up by name.
    """
    unpickler = pickle.Unpickler(file)
    func, args = unpickler.load()
    definitions = unpickler.load()
    for item in definitions:
        is_top_level = item.__module__ == "__main__" and item.__qualname__.isidentifier()
        if is_top_level:
            vars(main).setdefault(item.__qualname__, item)
    return func, args, definitions


def definition(number: int) -> Any:
    """Stand in a pickle for one of the caller's definitions. `receive` puts the real one there."""
    raise pickle.UnpicklingError("only the job that sent a definition can resolve it")


def send_back(value: Any, file: IO[bytes], definitions: Sequence[Any]) -> None:
    """In a rank, pickle a value for the caller, with each definition replaced by its number."""
    numbers = {id(item): number for number, item in enumerate(definitions)}

    class Inbound(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            if id(obj) in numbers:
                return definition, (numbers[id(obj)],)
            return super().reducer_override(obj)

    Inbound(file).dump(value)


def receive(file: IO[bytes], definitions: Sequence[Any]) -> Any:
    """In the caller, read a value that `send_back` has written."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            if found is definition:
                return definitions.__getitem__
            return found

    return Unpickler(file).load()


def describe_error(error: BaseException, definitions: Sequence[Any]) -> tuple[str, list[bytes]]:
    """In a rank, return an exception's text and up to two pickles of it, for `rebuild_error`.

    The first pickle is the usual one. It calls the constructor with `args`, which fails or garbles
    the message if the constructor takes other things. The second has the exception's parts instead.
    """
    attributes = {name: value for name, value in vars(error).items() if _can_pickle(value)}
    args = error.args
    if not _can_pickle(args):
        args = (str(error),)
    parts = type(error), args, attributes

    pickles = []
    for form in error, parts:
        buffer = io.BytesIO()
        with contextlib.suppress(Exception):
            send_back(form, buffer, definitions)
            pickles.append(buffer.getvalue())
    return str(error), pickles


def rebuild_error(
    text: str, pickles: list[bytes], definitions: Sequence[Any]
) -> BaseException | None:
    """In the caller, rebuild a rank's exception, or return None if no pickle of it loads.

    The result is the first version whose message is `text`, or else the last one that loads.
    """
    rebuilt = None
    for data in pickles:
        with contextlib.suppress(Exception):
            form = receive(io.BytesIO(data), definitions)
            if isinstance(form, tuple):
                form = _error_from_parts(*form)
            rebuilt = form
            if str(rebuilt) == text:
                break
    return rebuilt


def _error_from_parts(
    kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]
) -> BaseException:
    """Build an exception without calling its constructor."""
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


class _Part(NamedTuple):
    """Something inside a value that is to be pickled."""

    place: str  # how the user would refer to it, such as "args[0].lock"
    value: Any


def find_unpicklable(roots: dict[str, Any]) -> str:
    """Name the innermost part of these values that cannot be pickled.

    The result is the subject of a sentence, such as "args[0].lock, a lock,".
    """
    culprit = _Part("something", None)
    parts: Iterable[_Part] = [_Part(name, value) for name, value in roots.items()]
    seen: set[int] = set()
    for _ in range(_DEEPEST_SEARCH):
        inner = _first_unpicklable(parts, seen)
        if inner is None:
            break
        culprit = inner
        seen.add(id(culprit.value))
        if _is_library_function(culprit.value):  # The user cannot change what it has captured.
            break
        parts = _parts_of(culprit)
    return f"{culprit.place}, a {type(culprit.value).__name__},"


def _first_unpicklable(parts: Iterable[_Part], seen: set[int]) -> _Part | None:
    for part in parts:
        if id(part.value) not in seen and not _can_pickle(part.value):
            return part
    return None


def _is_library_function(value: Any) -> bool:
    file = getattr(value, "__globals__", {}).get("__file__")
    return bool(file) and not is_user_file(file)


def _parts_of(whole: _Part) -> Iterator[_Part]:
    """Yield what pickling this value would pickle next."""
    place, value = whole
    if isinstance(value, FunctionType):
        yield from _parts_of_function(value)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield _Part(f"{place}[{key!r}]", item)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield _Part(f"{place}[{index}]", item)
    else:
        attributes = dict(getattr(value, "__dict__", {}))
        for name in _HIDDEN_ATTRIBUTES:
            attributes[name] = getattr(value, name, None)
        for name, item in attributes.items():
            if name not in _IGNORED_ATTRIBUTES:
                yield _Part(f"{place}.{name}", item)
        yield _Part(type(value).__name__, type(value))


def _parts_of_function(function: FunctionType) -> Iterator[_Part]:
    """Yield the globals that a function uses, the variables of its closure, and its defaults."""
    variables = {
        name: function.__globals__[name]
        for name in _names_used(function.__code__)
        if name in function.__globals__
    }
    cells = function.__closure__ or ()
    for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
        with contextlib.suppress(ValueError):  # The variable has not been assigned yet.
            variables[name] = cell.cell_contents
    for name, item in variables.items():
        yield _Part(f"{function.__qualname__}'s variable {name}", item)

    positional_defaults = function.__defaults__ or ()
    keyword_defaults = function.__kwdefaults__ or {}
    for item in *positional_defaults, *keyword_defaults.values():
        yield _Part(f"a default of {function.__qualname__}", item)


def _names_used(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names in this code, and in the functions nested in it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_used(constant)


def _can_pickle(value: Any) -> bool:
    try:
        with open(os.devnull, "wb") as nowhere:
            Outbound(nowhere).try_out(value)
    except Exception:
        return False
    return True
