"""paddle.distributed's collectives. Roots and peers are ranks of the job."""

import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from oarlock import train
from oarlock.compat.paddle.groups import Group, get_group
from oarlock.graph.program import Variable
from oarlock.graph.tensor import Tensor
from oarlock.kernels.calls import OPS
from oarlock.train import static

__all__ = [
    "P2POp",
    "ReduceOp",
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "alltoall",
    "alltoall_single",
    "barrier",
    "batch_isend_irecv",
    "broadcast",
    "broadcast_object_list",
    "gather",
    "irecv",
    "isend",
    "recv",
    "reduce",
    "reduce_scatter",
    "scatter",
    "scatter_object_list",
    "send",
]


class ReduceOp(enum.IntEnum):
    SUM, MAX, MIN, PROD, AVG = range(len(OPS))


class Task:
    """What every call returns, even one that has been waited for."""

    def __init__(self, started: Any = None) -> None:
        self._started = started

    def wait(self) -> bool:
        if self._started:
            self._started.wait()
        return True

    def is_completed(self) -> bool:
        return not self._started or bool(self._started.done())


def _collective(function: Callable[..., Any]) -> Callable[..., Any]:
    """Fills in `group`, and skips the call on a rank outside it. The function may return a task."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Task | None:
        given = signature.bind(*arguments, **options)
        group = given.arguments["group"] = given.arguments.get("group") or get_group()
        if not group.is_member():
            return None
        task = Task(function(*given.args, **given.kwargs))
        if given.arguments.get("sync_op", True):
            task.wait()
        return task if "sync_op" in signature.parameters else None

    return call


def _position(group: Group, rank: int) -> int:
    if rank not in group.ranks:
        raise ValueError(f"rank {rank} is not in the group {group.ranks}")
    return group.ranks.index(rank)


def _array(tensor: Any) -> Any:
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"this collective needs an eager tensor, not a {type(tensor).__name__}; a program "
            "can hold all_reduce, reduce, broadcast and all_gather"
        )
    return tensor.array


def _stacked(tensors: Sequence[Any]) -> Any:
    return train.stack([Tensor(_array(each)) for each in tensors]).array


def _start(method: Any, sync_op: bool, *arguments: Any, **options: Any) -> Any:
    result = method(*arguments, **options, wait=sync_op)
    return None if sync_op else result


def _into_list(tensors: list[Any], model: Any, count: int) -> Any:
    """Fills a list with the rows of a new array, which is returned."""
    array = _array(model)
    with model.place.entered():
        rows = model.place.library.empty((count, *array.shape), array.dtype)
    tensors[:] = [Tensor(rows[index, ...]) for index in range(count)]
    return rows


@_collective
def all_reduce(tensor: Any, op: int = ReduceOp.SUM, group: Any = None, sync_op: bool = True) -> Any:
    if isinstance(tensor, Variable):
        static.all_reduce(tensor, OPS[op], group.ranks)
        return None
    return _start(group.oarlock.all_reduce, sync_op, _array(tensor), OPS[op])


@_collective
def reduce(
    tensor: Any, dst: int, op: int = ReduceOp.SUM, group: Any = None, sync_op: bool = True
) -> Any:
    if isinstance(tensor, Variable):
        static.reduce(tensor, _position(group, dst), OPS[op], group.ranks)
        return None
    return _start(group.oarlock.reduce, sync_op, _array(tensor), _position(group, dst), OPS[op])


@_collective
def broadcast(tensor: Any, src: int, group: Any = None, sync_op: bool = True) -> Any:
    if isinstance(tensor, Variable):
        static.broadcast(tensor, _position(group, src), group.ranks)
        return None
    return _start(group.oarlock.broadcast, sync_op, _array(tensor), _position(group, src))


@_collective
def all_gather(tensor_list: list[Any], tensor: Any, group: Any = None, sync_op: bool = True) -> Any:
    if isinstance(tensor, Variable):
        rows = static.all_gather(tensor.unsqueeze(0), group.ranks)
        tensor_list[:] = [rows[index] for index in range(group.nranks)]
        return None
    rows = _into_list(tensor_list, tensor, group.nranks)
    return _start(group.oarlock.all_gather, sync_op, _array(tensor), out=rows)


@_collective
def gather(
    tensor: Any, gather_list: Any = None, dst: int = 0, group: Any = None, sync_op: bool = True
) -> Any:
    root = _position(group, dst)
    rows = _into_list(gather_list, tensor, group.nranks) if root == group.rank else None
    return _start(group.oarlock.gather, sync_op, _array(tensor), root, out=rows)


@_collective
def scatter(
    tensor: Any, tensor_list: Any = None, src: int = 0, group: Any = None, sync_op: bool = True
) -> Any:
    root = _position(group, src)
    rows = _stacked(tensor_list) if root == group.rank else None
    return _start(group.oarlock.scatter, sync_op, rows, root, out=_array(tensor)[None])


@_collective
def reduce_scatter(
    tensor: Any, tensor_list: Any, op: int = ReduceOp.SUM, group: Any = None, sync_op: bool = True
) -> Any:
    rows, out = _stacked(tensor_list), _array(tensor)[None]
    return _start(group.oarlock.reduce_scatter, sync_op, rows, OPS[op], out=out)


@_collective
def alltoall(
    out_tensor_list: list[Any], in_tensor_list: Any, group: Any = None, sync_op: bool = True
) -> Any:
    given = _stacked(in_tensor_list)
    rows = _into_list(out_tensor_list, in_tensor_list[0], group.nranks)
    return _start(group.oarlock.all_to_all, sync_op, given, out=rows)


@_collective
def alltoall_single(
    out_tensor: Any,
    in_tensor: Any,
    in_split_sizes: Any = None,
    out_split_sizes: Any = None,
    group: Any = None,
    sync_op: bool = True,
) -> Any:
    if not in_split_sizes and not out_split_sizes:
        return _start(group.oarlock.all_to_all, sync_op, _array(in_tensor), out=_array(out_tensor))
    given = Tensor(_array(in_tensor)).split(in_split_sizes or group.nranks)
    taken = Tensor(_array(out_tensor)).split(out_split_sizes or group.nranks)
    tasks = [group.oarlock.send(x.array, peer, wait=False) for peer, x in enumerate(given)]
    tasks += [group.oarlock.recv(x.array, peer, wait=False) for peer, x in enumerate(taken)]
    for task in tasks:
        task.wait()
    return None


@_collective
def send(tensor: Any, dst: int = 0, group: Any = None, sync_op: bool = True) -> Any:
    return _start(group.oarlock.send, sync_op, _array(tensor), _position(group, dst))


@_collective
def recv(tensor: Any, src: int = 0, group: Any = None, sync_op: bool = True) -> Any:
    return _start(group.oarlock.recv, sync_op, _array(tensor), _position(group, src))


def isend(tensor: Any, dst: int, group: Any = None) -> Any:
    return send(tensor, dst, group, sync_op=False)


def irecv(tensor: Any, src: int, group: Any = None) -> Any:
    return recv(tensor, src, group, sync_op=False)


class P2POp(NamedTuple):
    op: Callable[..., Any]
    tensor: Any
    peer: int
    group: Any = None


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Any]:
    return [each.op(each.tensor, each.peer, each.group) for each in p2p_op_list]


@_collective
def barrier(group: Any = None) -> None:
    group.oarlock.barrier()


@_collective
def all_gather_object(object_list: list[Any], obj: Any, group: Any = None) -> None:
    object_list[:] = group.oarlock.all_gather_object(obj)


@_collective
def broadcast_object_list(object_list: list[Any], src: int, group: Any = None) -> None:
    object_list[:] = group.oarlock.broadcast_object(object_list, _position(group, src))


@_collective
def scatter_object_list(
    out_object_list: list[Any], in_object_list: Any = None, src: int = 0, group: Any = None
) -> None:
    everyones = group.oarlock.broadcast_object(in_object_list, _position(group, src))
    out_object_list[:] = [everyones[group.rank]]
