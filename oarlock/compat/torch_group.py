"""torch.distributed's ProcessGroup, on top of an oarlock Group.

One of PyTorch's collectives can take several of Group's. So each becomes a function that makes
blocking calls, and those functions take turns on a queue of their own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from oarlock.compat.torch_work import Tensors, Work
from oarlock.kernels import call_log, calls
from oarlock.kernels.arrays.host import Array, as_array
from oarlock.kernels.group import Group
from oarlock.kernels.p2p import Context
from oarlock.kernels.validation import INVALID

_OPS = {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_OPS_BY_TYPE = {getattr(dist.ReduceOp, name): op for name, op in _OPS.items()}
_LOG = "torch"  # PyTorch's calls are always logged, under this name, as they are on Gloo.


class Plan(NamedTuple):
    """A collective whose arguments have been checked."""

    results: Tensors
    run: Callable[[], Any]  # It makes the blocking calls that fill the results.


def _call(start: Callable[..., Work], name: str = "") -> Callable[..., Work]:
    """Make a method that starts a call pass through `ProcessGroup._make_call`."""
    name = name or start.__name__

    def method(self: "ProcessGroup", *arguments: Any, **named: Any) -> Work:
        return self._make_call(name, start, arguments, named)

    return method


def collective(make_plan: Callable[..., Plan], name: str = "") -> Callable[..., Work]:
    """Turn a method that returns a Plan into one that starts the plan and returns its Work.

    An invalid call still takes its turn, so that the other ranks get an error and do not wait.
    """
    name = name or make_plan.__name__

    def start(self: "ProcessGroup", *arguments: Any, **named: Any) -> Work:
        opts = named.get("opts")
        if opts is None and arguments:
            opts = arguments[-1]
        try:
            plan = make_plan(self, *arguments, **named)
        except INVALID as error:
            call = calls.Call(name, calls.caller())
            self._start(Plan([], partial(self.group._state.decline, call, str(error))), None, name)
            raise
        return self._start(plan, opts, name)

    return _call(start, name)


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """The methods have PyTorch's names. Most take either an options object or its main field."""

    def __init__(self, group: Group) -> None:
        super().__init__(group.rank, group.size)
        self.group = group
        self._name = ""
        self._description = ""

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

    @collective
    def allreduce(self, tensors: Any, opts: Any = None) -> Plan:
        op = _op_of(opts)
        return self._plan_each(lambda x: self.group.all_reduce(x, op), tensors)

    @collective
    def reduce(self, tensors: Any, opts: Any, op: Any = None) -> Plan:
        if isinstance(opts, int):
            root = opts
            op = _op_of(op)
        else:
            root = opts.rootRank
            op = _op_of(opts)
        return self._plan_each(lambda x: self.group.reduce(x, root, op), tensors)

    @collective
    def broadcast(self, tensors: Any, opts: Any = 0) -> Plan:
        root = getattr(opts, "rootRank", opts)
        return self._plan_each(lambda x: self.group.broadcast(x, root), tensors)

    @collective
    def barrier(self, opts: Any = None) -> Plan:
        return Plan([], self.group.barrier)

    @collective
    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Plan:
        results = outputs
        if not torch.is_tensor(inputs):  # There is a list of results for each input in a list.
            results = outputs[0]
        (x,) = self._views(inputs)
        parts = self._views(results)
        self._check_blocks(parts, x)
        return Plan(results, lambda: _copy_blocks(self.group.all_gather(x), parts))

    @collective
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Plan:
        results = _first_list(outputs)
        (x,) = self._views(inputs)
        parts = self._views(results)
        root = opts.rootRank
        if root == self.group.rank:
            self._check_blocks(parts, x)
        return Plan(results, lambda: _copy_blocks(self.group.gather(x, root), parts))

    @collective
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Plan:
        (out,) = self._views(outputs)
        parts = self._views(_first_list(inputs))
        root = opts.rootRank
        if root == self.group.rank:
            self._check_blocks(parts, out)

        def scatter(target: Array) -> None:
            source = None
            if parts:
                source = np.concatenate(parts, None)
            self.group.scatter(source, root, out=target)

        return Plan(outputs, partial(_fill, out, scatter))

    @collective
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Plan:
        (out,) = self._views(outputs)
        parts = self._views(inputs[0])
        op = _op_of(opts)
        self._check_blocks(parts, out)

        def reduce(target: Array) -> None:
            self.group.reduce_scatter(np.concatenate(parts, None), op, out=target)

        return Plan(outputs, partial(_fill, out, reduce))

    def _gather_each(self, outputs: Any, inputs: Any, opts: Any = None) -> Plan:
        def gather(out: Array, x: Array) -> None:
            shape = (self.group.size, *x.shape)
            _fill(out, lambda target: self.group.all_gather(x, out=target), shape)

        self._check_sizes(outputs, inputs)
        return self._plan_each(gather, outputs, inputs)

    def _reduce_each(self, outputs: Any, inputs: Any, opts: Any = None) -> Plan:
        op = _op_of(opts)

        def reduce(out: Array, x: Array) -> None:
            _fill(out, lambda target: self.group.reduce_scatter(x.reshape(-1), op, out=target))

        return self._plan_each(reduce, outputs, inputs)

    all_gather_single = all_gather_single_coalesced = collective(_gather_each, "all_gather")
    reduce_scatter_single = collective(_reduce_each, "reduce_scatter")
    reduce_scatter_single_coalesced = reduce_scatter_single

    @collective
    def all_to_all_single(
        self,
        output: Any,
        input: Any,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = None,
    ) -> Plan:
        (out,) = self._views(output)
        (x,) = self._views(input)
        out_blocks = self._split_rows(out, output_split_sizes)
        blocks = self._split_rows(x, input_split_sizes)
        is_uneven = bool(output_split_sizes or input_split_sizes or out.size != x.size)

        def exchange() -> None:
            # A rank whose own blocks are even cannot know that the other ranks' blocks are too.
            if self.group.all_reduce(np.array(is_uneven), "max"):
                self._exchange_blocks(blocks, out_blocks)
            else:
                _fill(out, lambda target: self.group.all_to_all(x, out=target), x.shape)

        return Plan([output], exchange)

    @collective
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Plan:
        out = self._views(outputs)
        blocks = self._views(inputs)
        if not len(out) == len(blocks) == self.group.size:
            raise ValueError(f"all_to_all needs {self.group.size} tensors, one for each rank")
        return Plan(outputs, partial(self._exchange_blocks, blocks, out))

    def _exchange_blocks(self, blocks: Sequence[Array], out: Sequence[Array]) -> None:
        """Do an all-to-all in which the two ends of a block need only agree on its size."""
        flat = [target.reshape(-1) for target in out]
        self.group.all_to_all_v([block.reshape(-1) for block in blocks], out=flat)
        for target, filled in zip(out, flat, strict=True):
            if not np.may_share_memory(target, filled):
                target[...] = filled.reshape(target.shape)

    @_call
    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> Work:
        (x,) = self._views(tensors)
        self.group._state.note_message(_LOG)
        task = self.group._send(x, dst, tag, wait=False, context=Context.TORCH, any_shape=True)
        return Work(tensors, task)

    @_call
    def recv(self, tensors: Tensors, src: int, tag: int = 0) -> Work:
        (x,) = self._views(tensors)
        self.group._state.note_message(_LOG)
        task = self.group._recv(x, src, tag, wait=False, context=Context.TORCH, any_shape=True)
        return Work(tensors, task)

    @_call
    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        raise NotImplementedError("the oarlock backend cannot receive from any rank; pass src")

    allreduce_coalesced = allreduce
    # Earlier releases of PyTorch call these.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _make_call(
        self, name: str, start: Callable[..., Work], arguments: Any, named: dict[str, Any]
    ) -> Work:
        """Start one of PyTorch's calls. Every collective and every message comes through here."""
        return start(self, *arguments, **named)

    def _views(self, tensors: Any) -> list[Array]:
        return [as_array(tensor) for tensor in as_list(tensors)]

    def _plan_each(self, call: Callable[..., Any], results: Any, *inputs: Any) -> Plan:
        """Plan one call for each result, which gets that result's array and those of its inputs."""
        arrays_by_call = list(zip(self._views(results), *map(self._views, inputs), strict=True))

        def run() -> None:
            for arrays in arrays_by_call:
                call(*arrays)

        return Plan(as_list(results), run)

    def _check_blocks(self, parts: Sequence[Array], model: Array) -> None:
        fits = all(part.size == model.size and part.dtype == model.dtype for part in parts)
        if len(parts) != self.group.size or not fits:
            raise ValueError(
                f"the list needs {self.group.size} tensors, one for each rank, "
                f"each of {model.size} {model.dtype} values"
            )

    def _check_sizes(self, wholes: Any, parts: Any) -> None:
        for whole, part in zip(as_list(wholes), as_list(parts), strict=True):
            expected = self.group.size * part.numel()
            if whole.numel() != expected:
                raise ValueError(f"the output must have {expected} elements, not {whole.numel()}")

    def _split_rows(self, x: Array, lengths: list[int]) -> list[Array]:
        """Cut axis 0 into a block for each rank. Without `lengths` the blocks are equal."""
        size = self.group.size
        rows = len(x)
        lengths = lengths or [rows // size] * size
        if len(lengths) != size or min(lengths) < 0 or sum(lengths) != rows:
            raise ValueError(f"{rows} rows cannot be split as {lengths} among {size} ranks")
        return np.split(x, np.cumsum(lengths)[:-1])

    def _start(self, plan: Plan, opts: Any, name: str) -> Work:
        state = self.group._state
        site = calls.caller()
        run = plan.run
        if log := state.log_of(_LOG):
            run = call_log.logged(log, name, next(iter(plan.results), None), run)

        def work() -> None:
            # A plan that was queued in one generation must not make its calls in the next.
            state.members.directory.raise_if_dropped()
            calls.on_behalf_of(site, run)

        if getattr(opts, "asyncOp", True):
            task = state.other_queues.submit(Context.TORCH, work, state.members.announce_exit)
            return Work(plan.results, task)
        state.other_queues.run(Context.TORCH, work)
        return Work(plan.results)


def _op_of(opts: Any) -> str:
    """Return oarlock's name for the reduction in an options object, a ReduceOp or its type."""
    chosen = getattr(opts, "reduceOp", opts)
    if chosen is None:
        return "sum"
    chosen = getattr(chosen, "op", chosen)
    if chosen not in _OPS_BY_TYPE:
        raise ValueError(f"the oarlock backend reduces with {', '.join(_OPS)}, not {chosen}")
    return _OPS_BY_TYPE[chosen]


def as_list(tensors: Any) -> Tensors:
    """PyTorch passes either a list of tensors or a single one."""
    if torch.is_tensor(tensors):
        return [tensors]
    return list(tensors)


def _first_list(lists: Sequence[Tensors]) -> Tensors:
    """PyTorch passes the root's tensors as a list in a list, and an empty list on other ranks."""
    if lists:
        return lists[0]
    return []


def _copy_blocks(blocks: Array | None, parts: Sequence[Array]) -> None:
    if blocks is not None:
        for block, part in zip(blocks, parts, strict=True):
            np.copyto(part, block.reshape(part.shape), casting="no")


def _fill(out: Array, call: Callable[[Array], Any], shape: tuple[int, ...] = (-1,)) -> None:
    """Have a call fill `out` as if it had this shape. PyTorch asks only that the sizes agree."""
    reshaped = out.reshape(shape)
    call(reshaped)
    if not np.may_share_memory(reshaped, out):  # Reshaping had to make a copy.
        out[...] = reshaped.reshape(out.shape)
