"""Lets a forked rank exit without taking the preloaded modules apart, where that loses nothing.

Most of an ordinary exit goes into that. The garbage collector walks the framework's objects several
times, Python frees them, and then C++ destructors empty the framework's registries. In a forked
rank, all of these also copy every page that they touch.

So the template's objects stay *frozen*, which hides them from the collector, while Python shuts
down in its usual way. That finalises whatever the script made, except what a frozen object refers
to. Three checks look for anything that could then be missed:

1. After the exit hooks: is there native code whose destructors we know nothing about? Then the
   whole exit is an ordinary one.
2. After Python has collected the modules: is an object with a finaliser still alive? Then
   everything is unfrozen and collected.
3. After Python has emptied the remaining modules: is a file or a connection still open? Then
   everything is unfrozen and collected too. Once nothing is open, the C++ destructors of the
   preloaded libraries are skipped.
"""

import gc
import io
import os
import re
import sys
import weakref
from collections.abc import Callable
from gc import collect
from gc import unfreeze as unfreeze_all
from os import close, listdir, read, readlink
from os import open as open_descriptor
from socket import AF_UNIX, SocketType, setdefaulttimeout
from types import BuiltinFunctionType, GeneratorType, ModuleType
from typing import Any

from oarlock.launcher.preload import _exit

# These are called after their module has been emptied.
_hide_globals = _exit.hide_globals
_stop_at_mark = _exit.stop_at_mark

# The native code of these packages only frees memory at exit, unless it has something open. They
# are PyTorch, NumPy and oarlock, with what each of them loads.
_KNOWN_PACKAGES = "torch|triton|nvidia|cuda|numpy|ml_dtypes|zmq|pyzmq|msgpack|psutil"
# The same holds for the libraries that Python and its standard modules use.
_KNOWN_LIBRARIES = (
    r"c|m|dl|rt|util|pthread|gcc_s|stdc\+\+|python[\d.]+|"
    r"z|bz2|lzma|ffi|ssl|crypto|uuid|expat|sqlite3|resolv|nss_\w+"
)
_OWN_FOLDER = os.path.normpath(os.path.join(__file__, "../../..")) + os.sep
_KNOWN_CODE = re.compile(
    rf"^$|^{re.escape(_OWN_FOLDER)}|/lib-dynload/|-packages/({_KNOWN_PACKAGES})(\.libs)?/"
    rf"|(^|/)(lib({_KNOWN_LIBRARIES})|ld-linux[\w-]*|linux-vdso)\.so[\d.]*$"
)
# The callbacks that these packages give to weak references only keep tables tidy.
_TIDYING = {
    "weakref",
    "_weakrefset",
    "logging",
    "threading",
    "importlib",
    "_frozen_importlib",
    "torch",
    "oarlock",
}
# The finalisers of these modules' classes only free what the process's end frees anyway. PyTorch
# keeps such objects for the tensors that have come from a DataLoader's workers.
_ONLY_FREEING = {"oarlock.rendezvous.sockets", "torch.multiprocessing.reductions"}
_SPECIAL = "__main__", "sys", "builtins"
_FILE_TYPES = io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper


class QuickExit:
    """The template makes one just before it freezes its objects. Each rank calls `begin`."""

    def __init__(self) -> None:
        # This module must work to the very end, and Python empties only those that it can find.
        del sys.modules[__name__]
        # The checks cannot see frozen objects, so those are looked at now, once for all ranks.
        self._is_possible = not _has_unknown_code() and not _any_needs_finalising()
        self._main_globals = vars(sys.modules["__main__"])
        # A module that is held here outlives the collection, so Python goes on to empty it.
        self._modules = [module for name, module in sys.modules.items() if name not in _SPECIAL]
        self._trigger = ModuleType(__name__)
        self._streams: list[Any] = []
        _exit.mark()

    def begin(self) -> None:
        """Make the first check, and arrange for the second. This is the last exit hook."""
        # Python made this dictionary before the imports, but everything in it is the script's.
        _exit.unfreeze(self._main_globals)
        del self._main_globals
        if not self._is_possible or _has_unknown_code():
            self._modules.clear()
            gc.unfreeze()
            return
        # Python empties the modules that outlive its collection, from the newest back to `sys`.
        vars(self._trigger)["trigger"] = _OnRelease(self._check_objects)
        sys.modules[__name__] = self._trigger

    def _check_objects(self) -> None:
        has_unknown_code = _has_unknown_code()  # A finaliser may have loaded some.
        if has_unknown_code or _any_needs_finalising():
            gc.unfreeze()
            # A collection that finds objects alive puts each after the one that holds it. They are
            # finalised in that order, so a wrapper can still write to its file.
            gc.collect()
            self._modules.clear()
            gc.collect()
        if has_unknown_code:
            return
        self._streams = _standard_streams("__stdout__", "__stderr__")
        vars(sys)["_oarlock_trigger"] = _OnRelease(self._check_what_is_open)
        if not _has_something_open():  # Then emptying the preloaded modules would only take time.
            for module in self._modules:
                _hide_globals(module)

    def _check_what_is_open(self) -> None:
        for stream in self._streams:  # Python leaves this to finalisers, which may now never run.
            try:  # noqa: SIM105, because contextlib has been emptied.
                stream.flush()
            except (OSError, ValueError):
                pass
        if _has_something_open():
            unfreeze_all()
            collect()
            if _has_something_open():
                return
        _stop_at_mark()


class _OnRelease:
    """Calls a function when the last reference to this object goes."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __del__(self) -> None:
        self._function()


def _has_unknown_code() -> bool:
    return not all(map(_KNOWN_CODE.search, _exit.libraries()))


def _standard_streams(*names: str) -> list[Any]:
    """Return the streams that have these names in `sys`, each before the layer under it."""
    streams = []
    for name in names:
        stream = getattr(sys, name, None)
        while type(stream) in _FILE_TYPES:
            streams.append(stream)
            stream = getattr(stream, "buffer", None) or getattr(stream, "raw", None)
    return streams


def _any_needs_finalising() -> bool:
    """Say whether the end of any object that is not frozen could have an effect."""
    streams = _standard_streams("__stdin__", "__stdout__", "__stderr__")
    items = filter(_exit.acts_at_its_end, gc.get_objects())
    try:
        return not all(_ends_quietly(item, streams) for item in items)
    except Exception:  # Any class can make a look at it fail.
        return True


def _ends_quietly(item: Any, streams: list[Any]) -> bool:
    kind = type(item)
    if kind in weakref.ProxyTypes:  # ctypes keeps its cache of array types tidy with these.
        (callback,) = gc.get_referents(item)
        return type(callback).__module__ == "_ctypes"
    if issubclass(kind, weakref.ref) and not hasattr(kind, "__del__"):
        callback = item.__callback__
        if callback.__module__ is None:  # C code has made it, as for the caches of `abc`.
            return isinstance(callback, BuiltinFunctionType)
        return callback.__module__.partition(".")[0] in _TIDYING
    if kind is GeneratorType:
        return item.gi_frame is None or item.gi_code.co_filename.startswith(_OWN_FOLDER)
    if kind in _FILE_TYPES:
        return item in streams or item.closed
    if kind in (io.BytesIO, io.StringIO, _OnRelease) or kind.__del__ is vars(SocketType)["__del__"]:
        return True
    return gc.is_finalized(item) or kind.__module__ in _ONLY_FREEING


# By the time of the last check, the other modules are empty. So the functions below can use only
# functions that are written in C, and that this module has its own names for.


def _has_something_open() -> bool:
    try:
        descriptors = [int(name) for name in listdir("/proc/self/fd")]
        return any(map(_needs_closing, descriptors)) or _has_named_shared_memory()
    except OSError:
        return True


def _needs_closing(descriptor: int) -> bool:
    """Say whether a descriptor is a file, a device or a network connection, such as Gloo's."""
    if descriptor <= 2:
        return False
    try:
        target = readlink(f"/proc/self/fd/{descriptor}")
    except FileNotFoundError:  # It was that of the listing.
        return False
    if not target.startswith("socket:"):
        return target.startswith("/") and not target.startswith(("/dev/null", "/memfd:"))
    setdefaulttimeout(None)  # With a timeout, the next line would change the socket's mode.
    connection = SocketType(fileno=descriptor)
    family = connection.family
    connection.detach()
    return bool(family != AF_UNIX)


def _has_named_shared_memory() -> bool:
    """Say whether a file in /dev/shm is mapped. PyTorch may remove it when a tensor is freed."""
    maps = b""
    descriptor = open_descriptor("/proc/self/maps", 0)
    while piece := read(descriptor, 1 << 16):
        maps += piece
    close(descriptor)
    return any(b" /dev/shm/" in line and b"(deleted)" not in line for line in maps.splitlines())
