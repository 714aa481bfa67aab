"""Pickles the function that spawn() sends to the ranks, and what the ranks send back.

Pickle usually stores a class or a function by name. Those that a rank cannot import, such as a
notebook's, are stored by value instead, and are called definitions here.

The definitions and the objects that are shared with the ranks are the caller's *originals*. On the
way back, each is stored only as its number, so that the caller gets its own class or queue again.

The objects that need more than cloudpickle are in reducers.py and sharing.py.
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
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any, NamedTuple, NewType

import cloudpickle

from oarlock.launcher.spawn import sharing, unpicklable
from oarlock.launcher.spawn.reducers import Reducers, class_names

# cloudpickle's registry of the modules that go by value is shared by all threads.
_registry_lock = threading.RLock()

# This is pickle's `buffer_callback`. A buffer for which it returns False stays out of the pickle.
OnBuffer = Callable[[pickle.PickleBuffer], bool]


class Call(NamedTuple):
    """What each rank is to run."""

    func: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def parts(self) -> dict[str, Any]:
        """Return the call's parts, by the names under which the user knows them."""
        name = getattr(self.func, "__name__", "func")
        return {name: self.func, "args": self.args, "kwargs": self.kwargs}


class PickledCall(NamedTuple):
    """A pickled call, and what goes with it."""

    pickles: list[bytes]  # `load_call` reads these, one after the other, from one file.
    originals: list[Any]
    sources: dict[str, list[str]]  # the lines of code that has no file, by its name
    sharing: sharing.SharingSetup | None  # None if nothing is shared
    descriptors: list[int]  # the caller's own, which a DescriptorServer must pass to the ranks
    locks: list[Callable[[int], int]]  # those of the fork context, for the same server
    warnings: list[str]


def dump_call(call: Call, *, local: bool) -> PickledCall:
    """Pickle a call for ranks that are `local` or on other hosts.

    Raises TypeError, which names the part that cannot be sent.
    """
    file = io.BytesIO()
    reducers = sharing.SharingReducers(local)
    pickler = Outbound(file, reducers)
    try:
        pickler.write(call)
    except Exception as error:
        name_the_culprit(error, call.parts(), lambda: sharing.SharingReducers(local))
        raise
    setup = reducers.setup()
    return PickledCall(
        [pickle.dumps(setup), file.getvalue()],
        pickler.definitions + reducers.shared,
        pickler.sources,
        setup,
        reducers.descriptors,
        reducers.locks,
        sorted(reducers.warnings),
    )


def name_the_culprit(
    error: Exception, parts: dict[str, Any], new_reducers: Callable[[], sharing.SharingReducers]
) -> None:
    """After pickling has failed, raise a TypeError that names the part at fault, if one is."""

    def write(value: Any, file: IO[bytes]) -> None:
        Outbound(file, new_reducers()).write(value)

    if isinstance(error, MemoryError) or _is_interrupt(error):
        return
    if message := unpicklable.explain_call(parts, functools.partial(_trial, write)):
        raise TypeError(message) from error


class Outbound(cloudpickle.Pickler):  # type: ignore[misc]
    """The pickler for what goes to the ranks.

    It adds to `importable` the modules that ranks can import, and trusts those that are in there.
    """

    def __init__(
        self, file: IO[bytes], reducers: sharing.SharingReducers, on_buffer: OnBuffer | None = None
    ) -> None:
        super().__init__(file, buffer_callback=on_buffer)
        self.importable: set[ModuleType] = set()
        self.definitions: list[Any] = []
        self.sources: dict[str, list[str]] = {}
        self.reducers = reducers
        self._goes_by_value = {"__main__": True}  # by module
        self._registered: list[ModuleType] = []  # We have told cloudpickle to send these by value.

    def write(self, value: Any) -> None:
        """Write a value, and then the originals that it holds."""
        with _registry_lock:
            # Unlike `finally`, this also cleans up if an interrupt comes during the clean-up.
            try:
                self.reducers.begin()
                self.dump(value)
                self.dump((list(self.definitions), list(self.reducers.shared)))
                self._clean_up()
            except BaseException:
                self._clean_up()
                raise

    def _clean_up(self) -> None:
        self.reducers.end()
        for module in self._registered:
            if module.__name__ in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.unregister_pickle_by_value(module)

    def reducer_override(self, obj: Any) -> Any:
        """Return how to pickle an object, or NotImplemented for the usual way."""
        if isinstance(obj, CodeType):
            return self._reduce_code(obj)
        if isinstance(obj, functools.cached_property):
            return _reduce_cached_property(obj)
        reduced = self.reducers.reduce(obj)
        if reduced is not NotImplemented:
            return reduced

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
            if isinstance(obj, type) and "_ctypes._CData" in class_names(obj):
                _drop_c_fields(reduced)
        return reduced

    def _reduce_code(self, code: CodeType) -> Any:
        """Keep the file name, which cloudpickle would drop, and note the source for tracebacks."""
        self.sources |= source_of(code)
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
            if module in self.importable or _is_importable(module):
                self.importable.add(module)
            else:
                by_value = True
                self._registered.append(module)
                cloudpickle.register_pickle_by_value(module)
        self._goes_by_value[name] = by_value
        return by_value


def source_of(code: CodeType) -> dict[str, list[str]]:
    """Return the lines of code that is in no file, by its name. Ranks can read any others."""
    name = code.co_filename
    if not os.path.exists(name) and (lines := linecache.getlines(name)):
        return {name: lines}
    return {}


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


def _drop_c_fields(reduced: Any) -> None:
    """Leave the fields out of a pickled C structure's class, since `_fields_` makes them anew."""
    attributes = reduced[2][0]
    for name, value in list(attributes.items()):
        if type(value).__name__ == "CField":
            del attributes[name]
    if "_fields_" in attributes:  # It must be set after the attributes that affect the layout.
        attributes["_fields_"] = attributes.pop("_fields_")


class LoadedCall(NamedTuple):
    call: Call
    originals: list[Any]
    has_locks: bool  # The caller shares a lock, or something that has one, such as a queue.


def load_call(file: IO[bytes], main: ModuleType, attempt: int) -> LoadedCall:
    """In a rank, read what `dump_call` has written. `attempt` is for `sharing.prepare_process`.

    The definitions from the caller's __main__ are also put into `main`, because plain pickle, as in
    torch.save, looks classes up by name.
    """
    setup = pickle.load(file)
    descriptors = []
    if setup:
        descriptors = sharing.prepare_process(setup, attempt)
    unpickler = Unpickler(file, sharing.received_descriptor, descriptors.__getitem__)
    call = unpickler.load()
    definitions, shared = unpickler.load()
    for item in definitions:
        is_top_level = item.__module__ == "__main__" and item.__qualname__.isidentifier()
        if is_top_level:
            vars(main).setdefault(item.__qualname__, item)
    return LoadedCall(call, definitions + shared, bool(setup and setup.has_locks))


class Unpickler(pickle.Unpickler):
    """Wherever the pickle calls the function `old`, this calls `new`."""

    def __init__(
        self, file: IO[bytes], old: object, new: object, buffers: Sequence[Any] = ()
    ) -> None:
        super().__init__(file, buffers=buffers)
        self._old = old
        self._new = new

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is self._old:
            return self._new
        return found


def original(number: int) -> Any:
    """Stand in a pickle for one of the caller's originals. `receive` puts the real one there."""
    raise pickle.UnpicklingError("only the job that sent an original can resolve it")


def send_back(
    value: Any, file: IO[bytes], originals: Sequence[Any], on_buffer: OnBuffer | None = None
) -> None:
    """In a rank, pickle a value for the caller, with each original replaced by its number."""
    _Inbound(file, originals, on_buffer).dump(value)


def explain_result(result: Any, originals: Sequence[Any], name: str = "result") -> str | None:
    """Say which part of a result `send_back` cannot pickle, or return None if there is none."""
    write = functools.partial(send_back, originals=originals)
    return unpicklable.explain_result({name: result}, functools.partial(_trial, write))


class _Inbound(cloudpickle.Pickler):  # type: ignore[misc]
    """The pickler for what goes to the caller."""

    def __init__(
        self, file: IO[bytes], originals: Sequence[Any], on_buffer: OnBuffer | None
    ) -> None:
        super().__init__(file, buffer_callback=on_buffer)
        self._numbers = {id(item): number for number, item in enumerate(originals)}
        self._reducers = Reducers()

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._numbers:
            return original, (self._numbers[id(obj)],)
        reduced = self._reducers.reduce(obj)
        if reduced is NotImplemented:
            return super().reducer_override(obj)
        return reduced


def receive(file: IO[bytes], originals: Sequence[Any], buffers: Sequence[Any] = ()) -> Any:
    """In the caller, read a value that `send_back` has written."""
    return Unpickler(file, original, originals.__getitem__, buffers).load()


def describe_error(error: BaseException, originals: Sequence[Any]) -> tuple[str, list[bytes]]:
    """In a rank, return an exception's text and up to two pickles of it, for `rebuild_error`.

    The first pickle is the usual one. It calls the constructor with `args`, which fails or garbles
    the message if the constructor takes other things. The second has the exception's parts instead.
    """
    write = functools.partial(send_back, originals=originals)
    attributes = {name: value for name, value in vars(error).items() if not _trial(write, value)}
    args = error.args
    if _trial(write, args):
        args = (str(error),)
    parts = type(error), args, attributes

    pickles = []
    for form in error, parts:
        buffer = io.BytesIO()
        with contextlib.suppress(Exception):
            send_back(form, buffer, originals)
            pickles.append(buffer.getvalue())
    return str(error), pickles


def rebuild_error(
    text: str, pickles: list[bytes], originals: Sequence[Any]
) -> BaseException | None:
    """In the caller, rebuild a rank's exception, or return None if no pickle of it loads.

    The result is the first version whose message is `text`, or else the last one that loads.
    """
    rebuilt = None
    for data in pickles:
        with contextlib.suppress(Exception):
            form = receive(io.BytesIO(data), originals)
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


def _trial(write: Callable[[Any, IO[bytes]], None], value: Any) -> Exception | None:
    """Return the error that `write` raises for this value, if any."""
    try:
        with open(os.devnull, "wb") as nowhere:
            write(value, nowhere)
    except Exception as error:
        if _is_interrupt(error):
            raise
        return error
    return None


def _is_interrupt(error: Exception) -> bool:
    from oarlock import interrupts  # A rank would start later if this were imported at the top.

    return interrupts.is_interrupt(error)
