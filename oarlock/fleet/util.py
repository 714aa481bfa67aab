"""Small helpers for trainers, under the names of Paddle's `fleet.util`.

In a job with servers, each collective here also acts as `fleet.barrier_worker`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.fleet import api
from oarlock.graph.parts import span
from oarlock.kernels.group import Group

__all__ = ["all_gather", "all_reduce", "barrier", "get_file_shard", "print_on_rank"]


def get_file_shard(files: Sequence[str]) -> list[str]:
    """Return this trainer's share of the files. The first trainers get any that are left over."""
    if isinstance(files, str):
        raise TypeError("files must be a list")
    return list(files[span(len(files), api.worker_index(), api.worker_num())])


def print_on_rank(message: str, rank_id: int) -> None:
    if api.is_worker() and api.worker_index() == rank_id:
        print(message)


def barrier(comm_world: str = "worker") -> None:
    if comm_world != "worker":
        raise ValueError(f"only trainers meet, so comm_world is 'worker', not {comm_world!r}")
    api.barrier_worker()


def all_reduce(input: Any, mode: str = "sum", comm_world: str = "worker") -> Any:
    return _group(comm_world).all_reduce(np.array(input), mode)


def all_gather(input: Any, comm_world: str = "worker") -> list[Any]:
    return list(_group(comm_world).all_gather_object(input))


def _group(comm_world: str) -> Group:
    # Without the barrier, trainers that have more data would wait for this one in a sync step.
    barrier(comm_world)
    return api.current().group()
