"""torch.distributed's operations, each as blocking calls on a Group."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from oarlock.errors import CollectiveMismatch
from oarlock.kernels import calls
from oarlock.kernels.arrays import Array, as_array
from oarlock.kernels.group import Group
from oarlock.kernels.lanes import Lane
from oarlock.kernels.tasks import Task

Tensors = Sequence[Any]

_OPS = {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_OPS_BY_TYPE = {getattr(dist.ReduceOp, name): op for name, op in _OPS.items()}


class Work(dist.Work):  # type: ignore[misc]
    def __init__(self, result: Tensors) -> None:
        super().__init__()
        self.task: Task | None = None  # None if it was done at once
        self._result = list(result)
        self._future: Any = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.task:
            self.task.wait(timeout.total_seconds() if timeout else None)
        return True

    def is_completed(self) -> bool:
        return not self.task or self.task.done()

    def result(self) -> Tensors:
        return self._result

    def get_future(self) -> Any:
        if self._future is None:
            task, result, done = self.task, self._result, torch.futures.Future()
            if task:
                # Only an error raised in `then` is one to PyTorch's C++ too.
                self._future = done.then(lambda _: task.result() or result)
                task.add_done_callback(lambda _: done.set_result(None))
            else:
                done.set_result(result)
                self._future = done
        return self._future


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, group: Group) -> None:
        super().__init__(group.rank, group.size)
        self.group = group
        self._post: Group = group.subgroup(range(group.size))  # as all-to-all uses `group`'s
        self._lanes: dict[object, Lane] = defaultdict(Lane)
        self._name = self._description = ""

    def getBackendName(self) -> str:
        return "oarlock"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        op = _op(opts)
        return self._each(opts, tensors, lambda x: self.group.all_reduce(x, op))

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        op, root = _op(opts), opts.rootRank
        return self._each(opts, tensors, lambda x: self.group.reduce(x, root, op))

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        root = opts.rootRank if opts else 0
        return self._each(opts, tensors, lambda x: self.group.broadcast(x, root))

    def barrier(self, opts: Any = None) -> Work:
        return self._start(opts, [], self.group.barrier)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        (x,), parts = _views(inputs), _views(outputs[0])
        return self._start(opts, outputs[0], lambda: _deal(self.group.all_gather(x), parts))

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        results = outputs[0] if outputs else []
        (x,), parts, root = _views(inputs), _views(results), opts.rootRank
        return self._start(opts, results, lambda: _deal(self.group.gather(x, root), parts))

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        (out,), parts, root = _views(outputs), _views(inputs[0] if inputs else []), opts.rootRank

        def scatter() -> None:
            self.group.scatter(np.stack(parts) if parts else None, root, out=out[None])

        return self._start(opts, outputs, scatter)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        (out,), parts, op = _views(outputs), _views(inputs[0]), _op(opts)
        return self._start(
            opts, outputs, lambda: self.group.reduce_scatter(np.stack(parts), op, out=out[None])
        )

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        def gather(out: Array, x: Array) -> None:
            _into(out, (self.group.size, *x.shape), lambda to: self.group.all_gather(x, out=to))

        return self._each(opts, outputs, gather, inputs)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        op = _op(opts)

        def reduce(out: Array, x: Array) -> None:
            _into(out, (-1,), lambda to: self.group.reduce_scatter(x.reshape(-1), op, out=to))

        return self._each(opts, outputs, reduce, inputs)

    def all_gather_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def reduce_scatter_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def all_to_all_single(
        self, output: Any, input: Any, taken: list[int], given: list[int], opts: Any = None
    ) -> Work:
        def blocks(x: Array, lengths: list[int]) -> list[Array]:
            return np.split(x, np.cumsum(lengths)[:-1] if lengths else self.group.size)

        def exchange(out: Array, x: Array) -> None:
            if self.group.all_reduce(np.array(bool(taken or given)), "max"):
                self._exchange(blocks(out, taken), blocks(x, given))
            else:
                _into(out, x.shape, lambda to: self.group.all_to_all(x, out=to))

        return self._each(opts, [output], exchange, [input])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        taken, given = _views(outputs), _views(inputs)
        return self._start(opts, outputs, lambda: self._exchange(taken, given))

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> Work:
        (x,) = _views(tensors)

        def send() -> None:
            self._post.send(np.array(tag), dst)
            self._post.send(x.reshape(-1), dst)

        return self._start(None, tensors, send, ("send", dst))

    def recv(self, tensors: Tensors, src: int, tag: int = 0) -> Work:
        (x,) = _views(tensors)

        def recv() -> None:
            sent = self._post.recv(np.array(0), src)
            _into(x, (-1,), lambda to: self._post.recv(to, src))
            if sent != tag:
                raise CollectiveMismatch(
                    f"a recv with tag {tag} met a send with tag {sent}; "
                    "the oarlock backend matches them in order"
                )

        return self._start(None, tensors, recv, ("recv", src), needed=False)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        raise NotImplementedError("the oarlock backend cannot receive from any rank; pass src")

    allreduce_coalesced = allreduce
    # Earlier releases of PyTorch call these.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _exchange(self, taken: Sequence[Array], given: Sequence[Array]) -> None:
        group = self.group
        if not len(taken) == len(given) == group.size:
            raise ValueError(f"all-to-all needs {group.size} blocks, one for each rank")
        tasks = [group.send(x.flatten(), rank, wait=False) for rank, x in enumerate(given)]
        for rank, out in enumerate(taken):
            _into(out, (-1,), partial(group.recv, src=rank))
        for task in tasks:
            task.wait()

    def _each(self, opts: Any, results: Tensors, call: Callable[..., Any], *more: Tensors) -> Work:
        rows = list(zip(_views(results), *map(_views, more), strict=True))

        def each() -> None:
            for row in rows:
                call(*row)

        return self._start(opts, results, each)

    def _start(
        self,
        opts: Any,
        result: Tensors,
        steps: Callable[[], Any],
        lane: object = None,
        needed: bool = True,  # by other ranks, even if this one's script ends first
    ) -> Work:
        work, run = Work(result), partial(calls.on_behalf_of, calls.caller(), steps)
        if getattr(opts, "asyncOp", True):
            work.task = self._lanes[lane].submit(
                run, self._post._team.announce_exit if needed else None
            )
        else:
            self._lanes[lane].run(run)
        return work


def _op(opts: Any) -> str:
    chosen = getattr(opts, "reduceOp", opts)
    chosen = dist.ReduceOp.SUM if chosen is None else getattr(chosen, "op", chosen)
    if chosen not in _OPS_BY_TYPE:
        raise ValueError(f"the oarlock backend reduces with {', '.join(_OPS)}, not {chosen}")
    return _OPS_BY_TYPE[chosen]


def _views(tensors: Tensors) -> list[Array]:
    return [as_array(tensor) for tensor in tensors]


def _deal(blocks: Array | None, parts: Sequence[Array]) -> None:
    if blocks is not None:
        for block, part in zip(blocks, parts, strict=True):
            np.copyto(part, block.reshape(part.shape), casting="no")


def _into(out: Array, shape: tuple[int, ...], fill: Callable[[Array], Any]) -> None:
    """PyTorch asks only that a result has the right number of elements."""
    fill(shaped := out.reshape(shape))
    if not np.may_share_memory(shaped, out):
        out[...] = shaped.reshape(out.shape)
