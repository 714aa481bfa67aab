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
from oarlock.kernels.arguments import INVALID
from oarlock.kernels.arrays.host import Array, as_array
from oarlock.kernels.group import Group
from oarlock.kernels.tasks import Task
from oarlock.kernels.work_queue import WorkQueue

Tensors = Sequence[Any]
Plan = tuple[Tensors, Callable[[], Any]]  # the results, and the calls that fill them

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

    def exception(self) -> BaseException | None:
        return self.task.exception() if self.task and self.task.done() else None

    def is_success(self) -> bool:
        return not self.exception()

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


def _collective(plan: Callable[..., Plan], name: str = "") -> Callable[..., Work]:
    """A method from one that only checks its arguments. An invalid call still takes its turn."""

    def method(self: "ProcessGroup", *arguments: Any, **named: Any) -> Work:
        opts = named.get("opts", arguments[-1] if arguments else None)
        try:
            results, steps = plan(self, *arguments, **named)
        except INVALID as error:
            call = calls.Call(name or plan.__name__, calls.caller())
            self._start(None, [], partial(self.group._decline, call, str(error)))
            raise
        return self._start(opts, results, steps)

    return method


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, group: Group) -> None:
        super().__init__(group.rank, group.size)
        self.group = group
        self._post: Group = group.subgroup(range(group.size))  # as all-to-all uses `group`'s
        self._lanes: dict[object, WorkQueue] = defaultdict(WorkQueue)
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

    @_collective
    def allreduce(self, tensors: Any, opts: Any = None) -> Plan:
        op = _op(opts)
        return _each(tensors, lambda x: self.group.all_reduce(x, op))

    @_collective
    def reduce(self, tensors: Any, opts: Any, op: Any = None) -> Plan:
        op, root = _op(op if isinstance(opts, int) else opts), getattr(opts, "rootRank", opts)
        return _each(tensors, lambda x: self.group.reduce(x, root, op))

    @_collective
    def broadcast(self, tensors: Any, opts: Any = 0) -> Plan:
        root = getattr(opts, "rootRank", opts)
        return _each(tensors, lambda x: self.group.broadcast(x, root))

    @_collective
    def barrier(self, opts: Any = None) -> Plan:
        return [], self.group.barrier

    @_collective
    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Plan:
        results = outputs if torch.is_tensor(inputs) else outputs[0]
        (x,), parts = _views(inputs), _views(results)
        self._check_blocks(parts, x)
        return results, lambda: _deal(self.group.all_gather(x), parts)

    @_collective
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Plan:
        results = outputs[0] if outputs else []
        (x,), parts, root = _views(inputs), _views(results), opts.rootRank
        if root == self.group.rank:
            self._check_blocks(parts, x)
        return results, lambda: _deal(self.group.gather(x, root), parts)

    @_collective
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Plan:
        (out,), parts, root = _views(outputs), _views(inputs[0] if inputs else []), opts.rootRank
        if root == self.group.rank:
            self._check_blocks(parts, out)

        def scatter(to: Array) -> None:
            self.group.scatter(np.concatenate(parts, None) if parts else None, root, out=to)

        return outputs, lambda: _into(out, scatter)

    @_collective
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Plan:
        (out,), parts, op = _views(outputs), _views(inputs[0]), _op(opts)
        self._check_blocks(parts, out)
        return outputs, lambda: _into(
            out, lambda to: self.group.reduce_scatter(np.concatenate(parts, None), op, out=to)
        )

    def _gather_each(self, outputs: Any, inputs: Any, opts: Any = None) -> Plan:
        def gather(out: Array, x: Array) -> None:
            _into(out, lambda to: self.group.all_gather(x, out=to), (self.group.size, *x.shape))

        self._check_sizes(outputs, inputs)
        return _each(outputs, gather, inputs)

    def _reduce_each(self, outputs: Any, inputs: Any, opts: Any = None) -> Plan:
        op = _op(opts)

        def reduce(out: Array, x: Array) -> None:
            _into(out, lambda to: self.group.reduce_scatter(x.reshape(-1), op, out=to))

        return _each(outputs, reduce, inputs)

    all_gather_single = all_gather_single_coalesced = _collective(_gather_each, "all_gather")
    reduce_scatter_single = _collective(_reduce_each, "reduce_scatter")
    reduce_scatter_single_coalesced = reduce_scatter_single

    @_collective
    def all_to_all_single(
        self, output: Any, input: Any, taken: list[int], given: list[int], opts: Any = None
    ) -> Plan:
        (out,), (x,) = _views(output), _views(input)
        blocks = self._cut(out, taken), self._cut(x, given)

        def exchange() -> None:
            if self.group.all_reduce(np.array(bool(taken or given or out.size != x.size)), "max"):
                self._exchange(*blocks)
            else:
                _into(out, lambda to: self.group.all_to_all(x, out=to), x.shape)

        return [output], exchange

    @_collective
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Plan:
        taken, given = _views(outputs), _views(inputs)
        if not len(taken) == len(given) == self.group.size:
            raise ValueError(f"all_to_all needs {self.group.size} tensors, one for each rank")

        def exchange() -> None:
            self.group.barrier()  # which a rank with a bad argument declines
            self._exchange(taken, given)

        return outputs, exchange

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
            _into(x, lambda to: self._post.recv(to, src))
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
        tasks = [group.send(x.flatten(), rank, wait=False) for rank, x in enumerate(given)]
        for rank, out in enumerate(taken):
            _into(out, partial(group.recv, src=rank))
        for task in tasks:
            task.wait()

    def _check_blocks(self, parts: Sequence[Array], model: Array) -> None:
        fits = all(part.size == model.size and part.dtype == model.dtype for part in parts)
        if len(parts) != self.group.size or not fits:
            raise ValueError(
                f"the list needs {self.group.size} tensors, one for each rank, "
                f"each of {model.size} {model.dtype} values"
            )

    def _check_sizes(self, wholes: Any, parts: Any) -> None:
        for whole, part in zip(_listed(wholes), _listed(parts), strict=True):
            if whole.numel() != (due := self.group.size * part.numel()):
                raise ValueError(f"the output must have {due} elements, not {whole.numel()}")

    def _cut(self, x: Array, lengths: list[int]) -> list[Array]:
        size, rows = self.group.size, len(x)
        lengths = lengths or [rows // size] * size
        if len(lengths) != size or min(lengths) < 0 or sum(lengths) != rows:
            raise ValueError(f"{rows} rows cannot be split as {lengths} among {size} ranks")
        return np.split(x, np.cumsum(lengths)[:-1])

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


def _listed(tensors: Any) -> Tensors:
    """PyTorch passes a lone tensor too."""
    return [tensors] if torch.is_tensor(tensors) else list(tensors)


def _views(tensors: Any) -> list[Array]:
    return [as_array(tensor) for tensor in _listed(tensors)]


def _each(results: Any, call: Callable[..., Any], *more: Any) -> Plan:
    rows = list(zip(_views(results), *map(_views, more), strict=True))
    return _listed(results), lambda: [call(*row) for row in rows]


def _deal(blocks: Array | None, parts: Sequence[Array]) -> None:
    if blocks is not None:
        for block, part in zip(blocks, parts, strict=True):
            np.copyto(part, block.reshape(part.shape), casting="no")


def _into(out: Array, fill: Callable[[Array], Any], shape: tuple[int, ...] = (-1,)) -> None:
    """PyTorch asks only that a result has the right number of elements."""
    fill(shaped := out.reshape(shape))
    if not np.may_share_memory(shaped, out):
        out[...] = shaped.reshape(out.shape)
