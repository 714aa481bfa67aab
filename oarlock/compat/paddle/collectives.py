"""paddle.distributed's collectives and messages, with Paddle's names and arguments.

As in Paddle, a root or a peer is given as a rank of the job, and not as a rank in the group.
"""

import enum
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from oarlock import train
from oarlock.compat.paddle import guards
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
    "recv_object_list",
    "reduce",
    "reduce_scatter",
    "scatter",
    "scatter_object_list",
    "send",
    "send_object_list",
]


class ReduceOp(enum.IntEnum):
    SUM, MAX, MIN, PROD, AVG = range(len(OPS))


class Task:
    """Paddle's handle on a call. A call that was done at once returns one too, without a task."""

    def __init__(self, task: Any = None) -> None:
        self._task = task

    def wait(self) -> bool:
        if self._task:
            self._task.wait()
        return True

    def is_completed(self) -> bool:
        return not self._task or bool(self._task.done())


def _collective(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a call so that `group` defaults to the world, and a rank outside the group skips it.

    The function returns an oarlock task if it has only started the work, and otherwise None.
    """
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
        if "sync_op" not in signature.parameters:
            return None
        return task

    return call


def _warn_of_older_order(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a call whose first two arguments, the outputs and the inputs, Paddle has swapped.

    If both are given by position and hold tensors, nothing tells which order the script means.
    So it gets today's order, and a warning if that replaces values of its own making.
    """
    out_name, in_name, *_ = inspect.signature(function).parameters
    # Python forgets which warnings it has shown whenever a library changes the filters.
    warned_lines = set()

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if len(arguments) < 2 or _is_empty_list(arguments[1]):
            return function(*arguments, **options)
        caller = sys._getframe(1)
        line = caller.f_code.co_filename, caller.f_lineno
        if line not in warned_lines and any(map(_may_be_input, _tensors_in(arguments[0]))):
            warnings.warn(
                f"{function.__name__} replaces the values in its first argument, as in Paddle 3, "
                f"but Paddle 2 took that as the input; write {out_name}= and {in_name}= to say "
                "which is which",
                stacklevel=2,
            )
            warned_lines.add(line)
        task = function(*arguments, **options)
        for each in _tensors_in(arguments[0]):
            each._was_output = True
        return task

    return call


def _tensors_in(argument: Any) -> list[Any]:
    if not isinstance(argument, list | tuple):
        argument = [argument]
    return [each for each in argument if isinstance(each, Tensor)]


def _may_be_input(tensor: Tensor) -> bool:
    """Say whether a tensor is neither all zeros, nor an output that a loop uses again."""
    return not hasattr(tensor, "_was_output") and bool(tensor.array.any())


def _is_empty_list(value: Any) -> bool:
    return isinstance(value, list) and not value


def _rank_in(group: Group, rank: int) -> int:
    if rank not in group.ranks:
        raise ValueError(f"rank {rank} is not in the group {group.ranks}")
    return group.ranks.index(rank)


def _peer_in(group: Group, in_job: int | None, in_group: int | None) -> int:
    """Return a peer's rank in the group. It is given in one of two ways, and is 0 by default."""
    if in_group is None:
        return _rank_in(group, in_job or 0)
    if in_job is not None:
        raise ValueError("give the peer's rank in the job or its rank in the group, but not both")
    return in_group


def _array(tensor: Any) -> Any:
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"this collective needs an eager tensor, not a {type(tensor).__name__}; a program "
            "can hold all_reduce, reduce, broadcast and all_gather"
        )
    guards.note_eager_collective()
    return tensor.array


def _stacked(tensors: Sequence[Any]) -> Any:
    return train.stack([Tensor(_array(each)) for each in tensors]).array


def _split_rows(tensor: Any, lengths: Any, count: int) -> list[Any]:
    """Return views of the blocks of axis 0. Without `lengths`, there are `count` equal blocks."""
    return [block.array for block in Tensor(_array(tensor)).split(lengths or count)]


def _start(method: Any, sync_op: bool, *arguments: Any, **options: Any) -> Any:
    """Call a method of an oarlock Group, and return its task unless it was waited for."""
    result = method(*arguments, **options, wait=sync_op)
    if sync_op:
        return None
    return result


def _as_rows(tensor: Any) -> Any:
    """Return a view of a tensor that has an axis 0, as the uneven collectives need."""
    array = _array(tensor)
    if array.ndim == 0:
        return array[None]
    return array


def _empty(model: Any, shape: Sequence[int]) -> Any:
    """Return a new array with the dtype and the place of a tensor."""
    with model.place.entered():
        return model.place.library.empty(shape, model.array.dtype)


def _into_list(tensors: list[Any], model: Any, count: int) -> Any:
    """Make an array of `count` rows like `model`, put its rows into the list, and return it."""
    rows = _empty(model, (count, *_array(model).shape))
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
        static.reduce(tensor, _rank_in(group, dst), OPS[op], group.ranks)
        return None
    return _start(group.oarlock.reduce, sync_op, _array(tensor), _rank_in(group, dst), OPS[op])


@_collective
def broadcast(tensor: Any, src: int, group: Any = None, sync_op: bool = True) -> Any:
    if isinstance(tensor, Variable):
        static.broadcast(tensor, _rank_in(group, src), group.ranks)
        return None
    return _start(group.oarlock.broadcast, sync_op, _array(tensor), _rank_in(group, src))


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
    root = _rank_in(group, dst)
    rows = None
    if root == group.rank:
        rows = _into_list(gather_list, tensor, group.nranks)
    return _start(group.oarlock.gather, sync_op, _array(tensor), root, out=rows)


@_collective
def scatter(
    tensor: Any, tensor_list: Any = None, src: int = 0, group: Any = None, sync_op: bool = True
) -> Any:
    root = _rank_in(group, src)
    blocks = None
    if root == group.rank:
        blocks = [_as_rows(each) for each in tensor_list]
    return _start(group.oarlock.scatter_v, sync_op, blocks, root, out=_as_rows(tensor))


@_collective
def reduce_scatter(
    tensor: Any, tensor_list: Any, op: int = ReduceOp.SUM, group: Any = None, sync_op: bool = True
) -> Any:
    rows = _stacked(tensor_list)
    out = _array(tensor)[None]
    return _start(group.oarlock.reduce_scatter, sync_op, rows, OPS[op], out=out)


@_warn_of_older_order
@_collective
def alltoall(
    out_tensor_list: list[Any], in_tensor_list: Any, group: Any = None, sync_op: bool = True
) -> Any:
    if _is_empty_list(in_tensor_list):  # This is Paddle 2's order, which has the inputs first.
        out_tensor_list, in_tensor_list = in_tensor_list, out_tensor_list
    if len(in_tensor_list) != group.nranks:
        raise ValueError(
            f"alltoall needs an input for each of {group.nranks} ranks, not {len(in_tensor_list)}"
        )
    blocks = [_as_rows(each) for each in in_tensor_list]
    # As in Paddle, tensors that are in the list already give the shapes of the blocks that come.
    models = in_tensor_list
    if out_tensor_list and all(isinstance(each, Tensor) for each in out_tensor_list):
        models = out_tensor_list
    out_tensor_list[:] = [Tensor(_empty(in_tensor_list[0], model.shape)) for model in models]
    out = [_as_rows(each) for each in out_tensor_list]
    return _start(group.oarlock.all_to_all_v, sync_op, blocks, out=out)


@_warn_of_older_order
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
    blocks = _split_rows(in_tensor, in_split_sizes, group.nranks)
    out = _split_rows(out_tensor, out_split_sizes, group.nranks)
    return _start(group.oarlock.all_to_all_v, sync_op, blocks, out=out)


@_collective
def send(tensor: Any, dst: int = 0, group: Any = None, sync_op: bool = True) -> Any:
    peer = _rank_in(group, dst)
    return _start(group.oarlock.send, sync_op, _array(tensor), peer)


@_collective
def recv(tensor: Any, src: int = 0, group: Any = None, sync_op: bool = True) -> Any:
    peer = _rank_in(group, src)
    return _start(group.oarlock.recv, sync_op, _array(tensor), peer)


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
    object_list[:] = group.oarlock.broadcast_object(object_list, _rank_in(group, src))


@_collective
def scatter_object_list(
    out_object_list: list[Any], in_object_list: Any = None, src: int = 0, group: Any = None
) -> None:
    out_object_list[:] = [group.oarlock.scatter_object(in_object_list, _rank_in(group, src))]


@_collective
def send_object_list(
    object_list: list[Any], dst: Any = None, group: Any = None, dst_in_group: Any = None
) -> None:
    group.oarlock.send_object(list(object_list), _peer_in(group, dst, dst_in_group))


@_collective
def recv_object_list(
    object_list: list[Any], src: Any = None, group: Any = None, src_in_group: Any = None
) -> None:
    object_list[:] = group.oarlock.recv_object(_peer_in(group, src, src_in_group))
