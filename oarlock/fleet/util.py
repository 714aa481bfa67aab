"""Small things that trainers do together. With servers, each collective is a barrier too."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.fleet import api
from oarlock.graph.parts import span
from oarlock.kernels.group import Group

__all__ = ["all_gather", "all_reduce", "barrier", "get_file_shard", "print_on_rank"]


def get_file_shard(files: Sequence[str]) -> list[str]:
    """This trainer's share. The first ones get one more if it does not come out even."""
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
    barrier(comm_world)  # so that sync steps of those with more data do not wait for this one
    return api.current().group()
