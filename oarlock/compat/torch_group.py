"""torch.distributed's ProcessGroup, on top of an oarlock Group.

One of PyTorch's collectives can take several of Group's. So each becomes a Plan that makes blocking
calls, and the plans take turns on a queue of their own.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from oarlock import interrupts
from oarlock.compat import torch_operators
from oarlock.compat import torch_plans as plans
from oarlock.compat.torch_backlog import backlog
from oarlock.compat.torch_errors import raise_for_torch
from oarlock.compat.torch_plans import Options, Plan
from oarlock.compat.torch_work import Tensors, Work, never_compiled, profiled
from oarlock.errors import CollectiveTimeout
from oarlock.kernels import call_log, calls
from oarlock.kernels.group import Group
from oarlock.kernels.p2p import Context
from oarlock.kernels.peers.members import Members
from oarlock.kernels.peers.monitor import Timeout
from oarlock.kernels.validation import INVALID
from oarlock.rendezvous.store.wait import check_timeout

_LOG = "torch"  # PyTorch's calls are always logged, under this name, as they are on Gloo.
_LARGEST_HELD_RECV = 1 << 20  # in bytes
_CPU = torch.device("cpu")
_groups: "interrupts.WeakList[ProcessGroup]" = interrupts.WeakList()
_backward_pass = torch._C._current_graph_task_id  # This returns -1 outside of one.
_is_profiling = torch.autograd._profiler_enabled


def _method(name: str, title: str, start: Callable[..., Work]) -> Callable[..., Any]:
    """Make PyTorch's method `name`. The profiler shows it under the `title` that Gloo gives it."""

    def method(self: "ProcessGroup", *arguments: Any, **named: Any) -> Any:
        try:
            tensors = _first_tensors(arguments)
            if tensors and (not tensors[0].is_cpu or torch_operators.is_observed(tensors[0])):
                return self._pass_on(name, tensors[0].device, arguments, named)
            if _is_profiling():
                inputs = _first_tensors(arguments[1:]) or tensors
                call = partial(start, self, *arguments, **named)
                work = profiled(f"{self.name()}:{title}", inputs, call)
            else:
                work = start(self, *arguments, **named)
        except Exception as error:
            raise_for_torch(error, self.advice)
        work.advice = self.advice
        return work

    return method


def _collective(name: str, title: str, make_plan: Callable[..., Plan]) -> Callable[..., Any]:
    # These are the parameters after the group and the options. Any further arguments are options.
    parameters = list(inspect.signature(make_plan).parameters)[2:]

    def start(self: "ProcessGroup", *arguments: Any, **named: Any) -> Work:
        data = {key: named.pop(key) for key in parameters if key in named}
        options = _options_of([*arguments[len(parameters) :], *named.values()])
        try:
            plan = make_plan(self.group, options, *arguments[: len(parameters)], **data)
        except INVALID as error:
            # An invalid call still takes its turn, so that the other ranks do not wait for it.
            call = calls.Call(title, calls.caller())
            decline = partial(self.group._state.decline, call, str(error))
            self._start(title, Plan([], decline), Options())
            raise
        return self._start(title, plan, options)

    return _method(name, title, start)


@never_compiled
class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """The methods have PyTorch's names.

    PyTorch's own groups have a backend object for each device. For the CPU, this group is its own.
    """

    advice = ""  # This is added to the error of a call that the group cannot make.
    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __init__(self, group: Group, global_ranks: Sequence[int], others: Any) -> None:
        """`others` is a group of PyTorch's own, which stands in wherever an operator is needed.

        Its backends, if it has any, get the tensors of devices other than the CPU.
        """
        super().__init__(group.rank, group.size)
        self.group = group
        self._global_ranks = list(global_ranks)
        self._others = others
        self._may_hold = group.backend == "shm"  # A network does its part in the background.
        self._name = ""
        self._description = ""
        self._calls_made = 0
        self._register_backend(_CPU, self.BackendType.CUSTOM, None)
        for device in others._device_types:
            backend = others._get_backend(device)
            kind = dist.Backend.backend_type_map.get(backend.name(), self.BackendType.CUSTOM)
            self._register_backend(device, kind, backend)
        self.bound_device_id = others.bound_device_id
        _groups.add(self)
        # The kernels would cost NCCL's calls some time too, so a job that has GPUs goes without.
        if not global_ranks and not others._device_types:
            torch_operators.install(_own_group)

    allreduce = _collective("allreduce", "all_reduce", plans.all_reduce)
    allreduce_coalesced = _collective(
        "allreduce_coalesced", "all_reduce", plans.all_reduce_coalesced
    )
    reduce = _collective("reduce", "reduce", plans.reduce)
    broadcast = _collective("broadcast", "broadcast", plans.broadcast)
    allgather = _collective("allgather", "all_gather", plans.all_gather)
    allgather_coalesced = _collective(
        "allgather_coalesced", "all_gather", plans.all_gather_coalesced
    )
    _allgather_base = _collective("_allgather_base", "all_gather", plans.all_gather_single)
    allgather_into_tensor_coalesced = _collective(
        "allgather_into_tensor_coalesced", "all_gather", plans.all_gather_single
    )
    gather = _collective("gather", "gather", plans.gather)
    scatter = _collective("scatter", "scatter", plans.scatter)
    reduce_scatter = _collective("reduce_scatter", "reduce_scatter", plans.reduce_scatter)
    _reduce_scatter_base = _collective(
        "_reduce_scatter_base", "reduce_scatter", plans.reduce_scatter_single
    )
    reduce_scatter_tensor_coalesced = _collective(
        "reduce_scatter_tensor_coalesced", "reduce_scatter", plans.reduce_scatter_single
    )
    alltoall = _collective("alltoall", "all_to_all", plans.all_to_all)
    alltoall_base = _collective("alltoall_base", "all_to_all", plans.all_to_all_single)
    _barrier = _collective("barrier", "barrier", plans.barrier)

    # Later releases of PyTorch call these.
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Any:
        device = getattr(opts, "device", None)
        if device is not None and torch.device(device.type) in self._others._device_types:
            return self._others.barrier(opts)
        return self._barrier(opts, timeout)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Wait in a barrier with this timeout. On every rank, the error names all absent ranks."""
        if timeout is not None and not isinstance(timeout, timedelta):
            timeout = timedelta(seconds=timeout)
        if timeout is not None and timeout <= timedelta():
            raise RuntimeError(f"Rank {self.rank()} timed out in monitoredBarrier: it had no time")
        try:
            self._barrier(timeout).wait()
        except CollectiveTimeout as error:
            # Scripts and their users look for these words of Gloo's.
            noun = "Ranks" if len(error._absent) > 1 else "Rank"
            absent = ", ".join(map(str, error._absent))
            error.args = (f"{noun} {absent} failed to pass monitoredBarrier: {error}",)
            raise

    def _send(self, tensors: Tensors, dst: int, tag: int = 0) -> Work:
        (x,) = plans.views(tensors)
        self.group._state.note_message(_LOG)
        task = self.group._send(x, dst, tag, wait=False, context=Context.TORCH, any_shape=True)
        if task.done() and task.exception() is None:  # The message has fitted the buffer.
            return Work(tensors)
        return Work(tensors, task)

    def _recv(self, tensors: Tensors, src: int | None, tag: int = 0) -> Work:
        (x,) = plans.views(tensors)
        state = self.group._state
        state.note_message(_LOG)
        site = calls.caller()
        receive = partial(
            self.group._recv, x, src, tag, context=Context.TORCH, any_shape=True, with_src=True
        )

        def start(wait: bool) -> Any:
            state.members.directory.raise_if_dropped()
            return calls.on_behalf_of(site, partial(receive, wait=wait))

        # The sender of a larger message would have to wait for as long as its recv is held.
        if self._may_hold and x.nbytes <= _LARGEST_HELD_RECV:
            task = backlog.hold(object(), partial(start, True), partial(start, False))
        else:
            backlog.release()
            task = start(False)
        return Work(tensors, task, is_recv=True)

    def _recv_from_anyone(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._recv(tensors, None, tag)

    send = _method("send", "send", _send)
    recv = _method("recv", "recv", _recv)
    recv_anysource = _method("recv_anysource", "recvAnySource", _recv_from_anyone)

    def split_group(self, ranks: Sequence[int], timeout: Any = None, **named: Any) -> Any:
        """All ranks call this. A DeviceMesh does so if the default group is bound to a GPU."""
        if not self._others._device_types:
            raise RuntimeError("only a group that has GPUs can be split; call new_group instead")
        has_cpu = True
        if devices := named.get("device_types"):
            has_cpu = _CPU in devices
            named["device_types"] = [device for device in devices if device != _CPU]
        others = self._others.split_group(ranks, timeout=timeout, **named)
        if others is None or not has_cpu:
            return others
        members = sorted(ranks)
        global_ranks = self._global_ranks or range(self.size())
        child = type(self)(self.group.subgroup(members), [global_ranks[r] for r in members], others)
        child.setGroupName(others.group_name)
        child.setGroupDesc(others.group_desc)
        child._set_default_timeout(timeout or self.options._timeout)
        return child

    def getBackendName(self) -> str:
        return "oarlock"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name
        self._others._set_group_name(name)

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        self._others._set_group_desc(description)

    def get_group_store(self) -> Any:
        return self._others.get_group_store()

    def _get_backend(self, device: Any) -> Any:
        if device.type == "cpu":
            return self
        return self._others._get_backend(device)

    def _get_sequence_number_for_group(self) -> int:
        return self._calls_made

    def _start_coalescing(self, device: Any) -> None:
        self._others._start_coalescing(device)

    def _end_coalescing(self, device: Any) -> Any:
        return self._others._end_coalescing(device)

    @property
    def options(self) -> Any:
        options = dist.ProcessGroupGloo._Options()
        options._timeout = timedelta(seconds=self.group._state.members.timeout.seconds)
        options.global_ranks_in_group = self._global_ranks
        return options

    def _set_default_timeout(self, timeout: timedelta) -> None:
        """Each group has a timeout of its own. Lightning makes one that waits for years."""
        self.group._state.members.timeout = Timeout(check_timeout(timeout.total_seconds()))

    def set_timeout(self, timeout: timedelta) -> None:
        self._set_default_timeout(timeout)
        self._others.set_timeout(timeout)

    def _pass_on(self, name: str, device: Any, arguments: Any, named: dict[str, Any]) -> Any:
        """Leave a call to an operator. That needs no backend for a meta tensor."""
        if device.type != "meta" and torch.device(device.type) not in self._device_types:
            raise TypeError(
                f"the tensor is on {device}, and this group takes only CPU tensors; "
                f"for GPUs too, ask for the backend 'cuda:nccl,cpu:{self.name()}'"
            )
        return torch_operators.dispatch(getattr(self._others, name), arguments, named)

    def _start(self, title: str, plan: Plan, options: Options) -> Work:
        state = self.group._state
        site = calls.caller()
        self._calls_made += 1
        run = plan.run
        if options.timeout is not None:
            run = partial(_run_within, state.members, options.timeout, run)
        if log := state.log_of(_LOG):
            run = call_log.logged(log, title, next(iter(plan.results), None), run)

        def work() -> None:
            # A plan that was queued in one generation must not make its calls in the next.
            state.members.directory.raise_if_dropped()
            calls.on_behalf_of(site, run)

        queues = state.other_queues
        run_here = partial(queues.run, Context.TORCH, work)
        submit = partial(queues.submit, Context.TORCH, work, state.members.announce_exit)
        if options.is_async and self._may_hold and _is_from_backward_pass():
            held = Work(plan.results, backlog.hold(_backward_pass(), run_here, submit))
            # The pass ends with its callbacks, and DDP adds the one that waits after its last call.
            torch.autograd.Variable._execution_engine.queue_callback(held.before_wait)
            return held
        backlog.release()
        if options.is_async:
            return Work(plan.results, submit())
        run_here()
        return Work(plan.results)


def _is_from_backward_pass() -> bool:
    """Say whether the group was called by C++ in a backward pass, as DDP's reducer calls it."""
    if _backward_pass() < 0:
        return False
    frame = sys._getframe()
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    return frame.f_code.co_name == "_engine_run_backward"


def _own_group(group: Any) -> ProcessGroup | None:
    return next((each for each in _groups if group is each or group is each._others), None)


def _run_within(members: Members, timeout: timedelta, run: Callable[[], Any]) -> None:
    usual = members.timeout
    try:
        members.timeout = Timeout(timeout.total_seconds())
        run()
    finally:
        members.timeout = usual


def _first_tensors(arguments: Sequence[Any]) -> Tensors:
    """Return the first list of tensors in the arguments, which may be nested or be one tensor."""
    for each in arguments:
        if isinstance(each, torch.Tensor):
            return [each]
        if isinstance(each, list | tuple) and each:
            if isinstance(each[0], torch.Tensor):
                return each
            if found := _first_tensors(each):
                return found
    return ()


def _options_of(values: Sequence[Any]) -> Options:
    """A method takes either an object with its options, or a root, an operator and a timeout."""
    op = timeout = None
    root = root_tensor = 0
    is_async = True
    for value in values:
        if isinstance(value, Options):
            return value
        if hasattr(value, "timeout"):
            op = getattr(value, "reduceOp", None)
            root = getattr(value, "rootRank", 0)
            root_tensor = getattr(value, "rootTensor", 0)
            is_async = getattr(value, "asyncOp", True)
            timeout = value.timeout
        elif isinstance(value, int):
            root = value
        elif isinstance(value, timedelta):
            timeout = value
        elif isinstance(value, dist.ReduceOp):  # PyTorch counts the type of a ReduceOp as one.
            op = value
    if timeout is not None and timeout.total_seconds() <= 0:  # That is how PyTorch leaves it unset.
        timeout = None
    name = "SUM"
    if op is not None:
        name = plans.OP_NAMES[getattr(op, "op", op)]
    return Options(name, root, root_tensor, timeout, is_async)
