"""Paddle's part of `frameworks.py`, for its groups on Gloo. Only `recover` uses it.

Paddle cannot end its store or its connections, and finds them again by the group's id. So each
`init_parallel_env` gets a new store on a new port, and Paddle's C++ sees new ids.
"""

import functools
import os
import socket
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core
from paddle.distributed import collective, parallel, parallel_helper
from paddle.distributed.communication.group import _GroupManager

from oarlock.kernels import generations, observation
from oarlock.kernels.peers.monitor import Timeout
from oarlock.recovery import waits
from oarlock.recovery.waits import Address

obstacle = ""  # This says why the groups cannot be formed again, if they cannot.
_store_addresses: set[Address] = set()
_gloo_addresses: list[bytes] = []


def install(key_prefix: Callable[[], str]) -> None:
    core.create_or_get_global_tcp_store = lambda: _store_for(key_prefix())
    for module in collective, parallel:
        waits.wrap(module, "_new_process_group_impl", functools.partial(_make_group, key_prefix))
    waits.wrap(paddle.DataParallel, "__init__", _make_wrapper)


def drop() -> None:
    waits.shut_down(b"".join(_gloo_addresses), set(_store_addresses))


def destroy() -> None:
    _GroupManager.group_map_by_id.clear()
    collective._group_map.clear()
    collective._group_map_by_name.clear()
    collective._group_map_backend.clear()
    collective._start_ring_id = 0
    collective._global_env = None
    parallel._global_parallel_env = None
    vars(parallel_helper)["__parallel_ctx__clz__"] = None
    _store_addresses.clear()
    _gloo_addresses.clear()


@functools.cache  # Once is enough.
def report_calls() -> None:
    def report(call: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if observer := observation.observer:
            observer()
        return call(*arguments, **named)

    # Scripts may have imported the functions of `paddle.distributed`, but those all call these.
    for name in "all_reduce", "all_gather", "broadcast", "reduce", "reduce_scatter", "scatter":
        waits.wrap(paddle.distributed.stream, name, report)


@functools.lru_cache(maxsize=1)
def _store_for(prefix: str) -> Any:
    """Have rank 0 begin a store, and connect to it. A size of 1 lets no rank wait in Paddle."""
    directory = generations.job_registry().directory
    host = os.environ["MASTER_ADDR"]
    port = 0
    if directory.rank == 0:
        with socket.socket() as placeholder:
            placeholder.bind(("", 0))
            port = placeholder.getsockname()[1]
        store = core.TCPStore(host, port, True, 1)
    port = directory.exchange("init_parallel_env()", port, Timeout())[0]
    _store_addresses.update(waits.resolve(host, port))
    if directory.rank != 0:
        store = waits.call_unless_dropped(core.TCPStore, host, port, False, 1)
    return store


def _make_group(
    key_prefix: Callable[[], str],
    make: Callable[..., Any],
    backend: str,
    store: Any,
    rank: int,
    size: int,
    *arguments: Any,
    **named: Any,
) -> Any:
    global obstacle
    if backend != "gloo":
        obstacle = f"Paddle's groups on {backend} cannot be formed again"
        return make(backend, store, rank, size, *arguments, **named)
    # The prefix is random, and the same on all ranks.
    number = named.get("group_id", 0) + int(key_prefix(), 16) % (1 << 30)
    group = waits.call_unless_dropped(core.ProcessGroupGloo.create, store, rank, size, number)
    _gloo_addresses.extend(store.get(f"{number}/{each}") for each in range(size))
    waits.raise_if_dropped()  # A drop may have come too early to find this group.
    return group


def _make_wrapper(make: Callable[..., Any], *arguments: Any, **named: Any) -> None:
    global obstacle
    obstacle = "Paddle's DataParallel cannot go on after a loss"
    make(*arguments, **named)
