"""Finds the part of a value that cannot be pickled, and names it as the user would."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from oarlock.launcher.preload.frames import is_user_file
from oarlock.launcher.spawn.reducers import Unsendable, class_names

# A trial pickles a value, and returns the error if there is one.
Trial = Callable[[Any], Exception | None]

_DEEPEST_SEARCH = 50  # levels
# Methods and partials keep their parts in these attributes, which are not in their __dict__.
_HIDDEN_ATTRIBUTES = ("__self__", "__func__", "func", "args", "keywords")
# Classes have these attributes, which cannot be pickled alone and never need to be.
_IGNORED_ATTRIBUTES = ("__dict__", "__weakref__", "_abc_impl")
# The user knows the objects of these modules, but not their parts.
_OPAQUE_MODULES = (
    "_ctypes.",
    "concurrent.futures.",
    "multiprocessing.",
    "oarlock.kernels.",
    "oarlock.pool.",
    "queue.",
    "subprocess.",
    "tempfile.",
    "threading.",
)

_FOR_THREADS = "create it inside the function, or share one from multiprocessing"
_FIXES = {  # for what goes to the ranks, by class
    "_io._IOBase": "pass its path instead",
    "_queue.SimpleQueue": _FOR_THREADS,
    "_thread.RLock": _FOR_THREADS,
    "_thread.lock": _FOR_THREADS,
    "mmap.mmap": "pass its file's path, or a SharedMemory",
    "multiprocessing.managers.BaseManager": "pass what it has made, such as manager.dict()",
    "queue.Queue": _FOR_THREADS,
    "tempfile._TemporaryFileWrapper": "pass its name instead",
    "threading.Barrier": _FOR_THREADS,
    "threading.Condition": _FOR_THREADS,
    "threading.Event": _FOR_THREADS,
    "threading.Semaphore": _FOR_THREADS,
}


class _Part(NamedTuple):
    """Something inside a value that is to be pickled."""

    place: str  # how the user would refer to it, such as "args[0].lock"
    value: Any


def explain_call(parts: dict[str, Any], trial: Trial) -> str | None:
    """Say which part of a call cannot be pickled, why, and what to do. None if all can be."""
    found = _innermost_unpicklable(parts, trial)
    if found is None:
        return None
    culprit, error = found
    fixes = [_FIXES[name] for name in class_names(type(culprit.value)) if name in _FIXES]
    fixes.append("create it inside the function instead")
    return _message(culprit, "to the ranks", error, fixes[0])


def explain_result(parts: dict[str, Any], trial: Trial) -> str | None:
    """Do the same for what a rank has returned."""
    found = _innermost_unpicklable(parts, trial)
    if found is None:
        return None
    culprit, error = found
    return _message(culprit, "back", error, "return plain data")


def _message(culprit: _Part, where: str, error: Exception, fix: str) -> str:
    if isinstance(error, Unsendable) and error.fix:
        fix = error.fix
    kind = type(culprit.value).__name__
    return f"{culprit.place}, a {kind}, cannot be sent {where} ({error}); {fix}"


def _innermost_unpicklable(roots: dict[str, Any], trial: Trial) -> tuple[_Part, Exception] | None:
    innermost = None
    parts: Iterable[_Part] = [_Part(name, value) for name, value in roots.items()]
    seen: set[int] = set()
    for _ in range(_DEEPEST_SEARCH):
        found = _first_unpicklable(parts, seen, trial)
        if found is None:
            break
        innermost = found
        culprit, _error = found
        seen.add(id(culprit.value))
        if _is_opaque(culprit.value):
            break
        parts = _parts_of(culprit)
    return innermost


def _first_unpicklable(
    parts: Iterable[_Part], seen: set[int], trial: Trial
) -> tuple[_Part, Exception] | None:
    for part in parts:
        if id(part.value) not in seen and (error := trial(part.value)):
            return part, error
    return None


def _is_opaque(value: Any) -> bool:
    """Say whether the user would not know a value's parts, and could not change them."""
    if isinstance(value, FunctionType):
        file = value.__globals__.get("__file__")
        return file is not None and not is_user_file(file)
    return any(name.startswith(_OPAQUE_MODULES) for name in class_names(type(value)))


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
