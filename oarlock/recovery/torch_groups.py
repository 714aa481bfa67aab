"""PyTorch's part of `frameworks.py`. PyTorch has no public means for any of this.

A rank can wait in five places, and each needs a way out of its own:

| The wait is for | It ends because |
|---|---|
| A call of Gloo's, or a key in the store | The sockets are shut down |
| A call of NCCL's | The communicator is aborted |
| The store to listen | This file does the waiting, instead of PyTorch |
| A connection to the store, or from a Gloo peer | It is made on a thread, which is left behind |
| A Gloo message from anyone, which watches no socket | It too is left behind on a thread |
"""

import contextlib
import ctypes
import functools
import inspect
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from oarlock.env.values import LOOPBACK
from oarlock.errors import Error
from oarlock.kernels import observation
from oarlock.recovery import waits
from oarlock.recovery.waits import Address

_ERRORS_ONLY = 2  # This is a level of PyTorch's C++ log.
_WHY_STALE = "was made before an error, an interrupt or the loss of a rank, which ended its group"

_store_is_made = threading.Event()  # This is clear while a TCPStore is being made.
_store_addresses: set[Address] = set()
_gloo_addresses: "weakref.WeakKeyDictionary[Any, bytes]" = weakref.WeakKeyDictionary()
_timeouts: "weakref.WeakKeyDictionary[Any, timedelta]" = weakref.WeakKeyDictionary()
# Each DDP wrapper has the parameters whose gradients it averages.
wrappers: "weakref.WeakKeyDictionary[Any, set[Any]]" = weakref.WeakKeyDictionary()
# If a DDP wrapper is the last to let go of a Gloo group, it waits for Gloo's threads with the GIL
# held. Just after a call, those still need the GIL. So groups are held here a little longer.
_held_groups: list[Any] = []
_stale_groups: "weakref.WeakSet[Any]" = weakref.WeakSet()


def install(key_prefix: Callable[[], str]) -> None:
    """Wrap the functions through which PyTorch makes its stores, its groups and DDP."""
    # Otherwise PyTorch's watchdog ends this process when NCCL loses a peer.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    _store_is_made.set()
    waits.wrap(sys.modules["torch.distributed.rendezvous"], "_create_c10d_store", _make_store)
    waits.wrap(c10d, "rendezvous", functools.partial(_meet_with_fresh_keys, key_prefix))
    waits.wrap(c10d, "_new_process_group_helper", _make_group)
    waits.wrap(DistributedDataParallel, "_ddp_init_helper", _prepare_wrapper)
    if dist.is_gloo_available() and os.environ.get("OARLOCK_REPLACE_GLOO") != "1":
        waits.wrap(dist.ProcessGroupGloo, "__init__", waits.call_unless_dropped)
        waits.wrap(dist.ProcessGroup, "recv_anysource", _ReceiveFromAnyone.begin)
    hold_groups()
    for group, (_, store) in c10d._world.pg_map.items():
        _note_group(group, store)
        if type(group) is dist.ProcessGroup:
            _timeouts[group] = group._get_backend(group._device_types[0]).options._timeout


def drop() -> None:
    _mute_warnings(True)
    _shut_down_sockets()
    if not _store_is_made.is_set():
        threading.Thread(target=_shut_down_until_store_fails, daemon=True).start()
    for backend in _nccl_backends():
        backend.abort()


def hold_groups() -> None:
    """Hold the present groups, and let go of those that have been destroyed."""
    _held_groups[:] = list(c10d._world.pg_map)


def allow() -> None:
    """Undo what `drop` has done to PyTorch itself."""
    _mute_warnings(False)


def describe() -> tuple[str, timedelta | None, bool] | None:
    """Return the fields of `frameworks.DefaultGroup`."""
    group = dist.group.WORLD
    if group is None:
        return None
    place = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if place != (str(group.rank()), str(group.size())):
        return None
    return str(dist.get_backend()), _timeouts.get(group), group.bound_device_id is not None


def has_been_used() -> bool:
    group = dist.group.WORLD
    if group is None:
        return False
    if len(c10d._world.pg_map) > 1 or c10d._default_pg_init_method != "env://" or not describe():
        return True
    # oarlock's backend counts its calls with those of oarlock's groups.
    return type(group) is dist.ProcessGroup and group._get_sequence_number_for_group() > 0


def make_default(backend: str, timeout: timedelta | None, binds_device: bool) -> None:
    device = None
    if binds_device:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group(backend, timeout=timeout, device_id=device)


def destroy() -> None:
    groups = list(c10d._world.pg_map)
    for wrapper in list(wrappers):
        _retire(wrapper)
    if groups and not dist.is_initialized():  # init_process_group has failed near its end.
        c10d._update_default_pg(groups[0])
    if _nccl_backends():
        c10d._abort_process_group()  # Destroying would wait for the calls that are queued.
    elif groups:
        dist.destroy_process_group()
    # PyTorch names groups by this count, which also grows when a group could not be made.
    c10d._world.group_count = 0
    hold_groups()
    _store_addresses.clear()
    _gloo_addresses.clear()
    if groups:
        _stale_groups.update(groups)
        check_calls()
    # Each init_process_group wraps the hook once more.
    while getattr(sys.excepthook, "__name__", "") == "_distributed_excepthook":
        sys.excepthook = inspect.getclosurevars(sys.excepthook).nonlocals["old_hook"]


def _mute_warnings(is_muted: bool) -> None:
    """PyTorch's C++ logs forty lines for each wait that a drop frees in the store."""
    with contextlib.suppress(OSError, ValueError):
        level, usual = _log_level()
        level.value = max(usual, _ERRORS_ONLY) if is_muted else usual


@functools.cache
def _log_level() -> tuple[ctypes.c_int, int]:
    level = ctypes.c_int.in_dll(ctypes.CDLL("libc10.so"), "FLAGS_caffe2_log_level")
    return level, level.value


def _make_store(
    make: Callable[..., Any], host: str, port: int, rank: int, size: int, timeout: Any, *more: Any
) -> Any:
    # The launcher may lead a store to its own port, or to loopback.
    _store_addresses.update(waits.resolve(host, port), waits.resolve(LOOPBACK, port))
    if "MASTER_ADDR" in os.environ and os.environ.get("MASTER_PORT", "").isdigit():
        master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        _store_addresses.update(waits.resolve(*master))
    # PyTorch's own tries cannot be stopped, and are up to seconds apart.
    deadline = time.monotonic() + timeout.total_seconds()
    while rank != 0 and not waits.is_listening(host, port) and not waits.dropped.wait(waits.TICK):
        if time.monotonic() > deadline:
            raise dist.DistNetworkError(f"timed out waiting for rank 0's store at {host}:{port}")
    _store_is_made.clear()
    try:
        waits.raise_if_dropped()
        if rank == 0:
            return make(host, port, rank, size, timeout, *more)
        # The store may have stopped listening again by now.
        store = waits.call_unless_dropped(make, host, port, rank, size, timeout, *more)
        # The bootstrap does this only on the thread of init_process_group; see `_oarlock_torch.py`.
        if store.check(["oarlock/served"]):
            store.wait(["oarlock/group"])
        return store
    finally:
        _store_is_made.set()


def _meet_with_fresh_keys(
    key_prefix: Callable[[], str], meet: Callable[..., Any], *arguments: Any, **named: Any
) -> Iterator[tuple[Any, int, int]]:
    """A file, or a server that an old group keeps alive, still has the keys of that group."""
    # The bootstrap names the groups for the agent by this; see `_oarlock_flight_recorder.py`.
    vars(torch._C._distributed_c10d)["_oarlock_generation"] = key_prefix()
    for store, rank, size in meet(*arguments, **named):
        if key_prefix():
            store = dist.PrefixStore(key_prefix(), store)
        yield store, rank, size


def _make_group(make: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    waits.raise_if_dropped()
    group, store = make(*arguments, **named)
    if store is not None:  # A rank that is not a member gets none.
        _timeouts[group] = named["timeout"]
        hold_groups()
        _note_group(group, store)
    if waits.dropped.is_set():  # The drop may have come too early to find this group.
        drop()
    return group, store


class _ReceiveFromAnyone:
    """Stands in for Gloo's `Work`, and has a `wait` that a drop can end."""

    def __init__(self, work: Any) -> None:
        self._work = work

    @classmethod
    def begin(cls, receive: Callable[..., Any], group: Any, *arguments: Any, **named: Any) -> Any:
        work = receive(group, *arguments, **named)
        if _gloo_addresses.get(group):
            return cls(work)
        return work

    def wait(self, *arguments: Any, **named: Any) -> Any:
        return waits.call_unless_dropped(self._work.wait, *arguments, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def _note_group(group: Any, store: Any) -> None:
    if type(group) is not dist.ProcessGroup:  # oarlock's backend is freed with oarlock's groups.
        return
    _gloo_addresses[group] = b"".join(
        waits.published_by_gloo(dist.PrefixStore(f"{device.type}/", store), group.size())
        for device in group._device_types
    )


def _shut_down_sockets() -> None:
    published = b"".join(_gloo_addresses.get(group, b"") for group in list(c10d._world.pg_map))
    waits.shut_down(published, set(_store_addresses))


def _shut_down_until_store_fails() -> None:
    """A store that is being made may connect only after the drop."""
    while not _store_is_made.wait(waits.TICK) and waits.dropped.is_set():
        _shut_down_sockets()


def _nccl_backends() -> list[Any]:
    return [
        group._get_backend(torch.device("cuda"))
        for group, config in list(c10d._world.pg_backend_config.items())
        if "cuda:nccl" in config and torch.device("cuda") in group._device_types
    ]


def _prepare_wrapper(prepare: Callable[..., Any], wrapper: Any, parameters: Any, *more: Any) -> Any:
    wrappers[wrapper] = set(parameters)
    return prepare(wrapper, parameters, *more)


def _retire(wrapper: Any) -> None:
    """Take a DDP wrapper off its module, and have it let go of its group's sockets and threads."""
    wrappers.pop(wrapper, None)
    if hasattr(wrapper, "reducer"):
        # A backward pass that was cut short has left these hooks armed.
        wrapper.reducer._remove_autograd_hooks()
    wrapper.reducer = wrapper.logger = wrapper.process_group = None
    wrapper.forward = _refuse_stale_wrapper


def _refuse_stale_wrapper(*arguments: Any, **named: Any) -> None:
    raise Error(
        f"this DistributedDataParallel {_WHY_STALE}; its module is intact, so make it again on "
        "all ranks, as in `ddp = DistributedDataParallel(ddp.module)`"
    )


@functools.cache  # Once is enough.
def check_calls() -> None:
    """Wrap the test with which each of torch.distributed's calls begins."""
    is_outside = c10d._rank_not_in_group

    def check(group: Any) -> Any:
        if torch.compiler.is_compiling():
            return is_outside(group)
        if group in _stale_groups:
            raise Error(
                f"this process group {_WHY_STALE}; make it again on all ranks with "
                "`torch.distributed.new_group`, or take `torch.distributed.group.WORLD` again"
            )
        observer = observation.observer
        # Functions such as `get_rank` begin so too, and are no collectives.
        if observer and not sys._getframe(1).f_code.co_name.startswith(("get_", "_get_")):
            observer()
        return is_outside(group)

    c10d._rank_not_in_group = check
