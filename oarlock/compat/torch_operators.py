"""Connects PyTorch's `c10d` operators, such as `torch.ops.c10d.allreduce_`, to oarlock's groups.

Gloo's calls all pass through these operators, where tracers, `CommDebugMode` and subclasses of
Tensor can see them, and some of PyTorch's C++ knows no other way. The operators' own kernels can
call only a backend that is written in C++. So each gets another kernel in front of those.
"""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from oarlock.compat.torch_plans import OP_NAMES, Options
from oarlock.compat.torch_work import Work, never_compiled

_OLDEST_PYTORCH = "2.13"  # Earlier releases cannot pass all the arguments to Python and back.
_KEY = torch.DispatchKey.BackendSelect  # It comes after modes and subclasses, and before devices.
_CPU_KEYS = torch.DispatchKey.CPU, torch.DispatchKey.SparseCPU

_METHODS = {
    "allreduce_": "allreduce",
    "allreduce_coalesced_": "allreduce_coalesced",
    "reduce_": "reduce",
    "broadcast_": "broadcast",
    "allgather_": "allgather",
    "allgather_coalesced_": "allgather_coalesced",
    "_allgather_base_": "_allgather_base",
    "allgather_into_tensor_coalesced_": "allgather_into_tensor_coalesced",
    "gather_": "gather",
    "scatter_": "scatter",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "_reduce_scatter_base",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_tensor_coalesced",
    "alltoall_": "alltoall",
    "alltoall_base_": "alltoall_base",
    "barrier": "barrier",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv_anysource",
}


class _Thread(threading.local):
    is_in_kernel = False
    started: list[Work] | None = None  # the calls that kernels have started during `dispatch`


_thread = _Thread()
_libraries: list[Any] = []  # Kernels last only as long as their library does.


def is_observed(tensor: Any) -> bool:
    """Say whether a mode or the tensor's class would see a call that went through an operator."""
    is_plain = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
    if is_plain and not torch._C._len_torch_dispatch_stack():
        return False
    return bool(_libraries) and not _thread.is_in_kernel


def dispatch(method: Callable[..., Any], arguments: Any, named: dict[str, Any]) -> Any:
    """Call a method of one of PyTorch's own groups, which calls an operator."""
    try:
        _thread.started = []
        theirs = method(*arguments, **named)
        # If the operator has reached a kernel below, that call's own work can do more than wait.
        return next(iter(_thread.started), theirs)
    finally:
        _thread.started = None


def install(own_group: Callable[[Any], Any]) -> None:
    """Add the kernels. `own_group` returns oarlock's group for one of PyTorch's, or else None."""
    if _libraries or torch.__version__ < _OLDEST_PYTORCH:
        return
    library = torch.library.Library("c10d", "IMPL")
    for name in _METHODS:
        library.impl(name, _Kernel(name, own_group), _KEY.name, with_keyset=True)
    _libraries.append(library)


@never_compiled
class _Kernel:
    def __init__(self, name: str, own_group: Callable[[Any], Any]) -> None:
        self._operator = getattr(torch.ops.c10d, name).default
        self._method = _METHODS[name]
        self._names = [argument.name for argument in self._operator._schema.arguments]
        self._own_group = own_group

    def __call__(self, keys: Any, *arguments: Any) -> Any:
        position = self._names.index("process_group")
        group = self._own_group(dist.ProcessGroup.unbox(arguments[position]))
        keys = keys.remove(_KEY)
        if group is None or keys.highestPriorityTypeId() not in _CPU_KEYS:
            return self._operator.redispatch(keys, *arguments)

        named = dict(zip(self._names, arguments, strict=False))  # Defaults are left out.
        passed = list(arguments[:position])
        if self._method == "barrier":
            passed = []  # Its tensor only says which device is meant.
        if self._method == "alltoall_base":
            passed += named["output_split_sizes"], named["input_split_sizes"]
        if "tag" in named:
            passed += arguments[position + 1 :]
        else:
            passed.append(_options_of(named))
        try:
            _thread.is_in_kernel = True
            work = getattr(group, self._method)(*passed)
        finally:
            _thread.is_in_kernel = False
        if _thread.started is not None:
            _thread.started.append(work)
        if len(self._operator._schema.returns) > 1:
            return arguments[0], work.boxed()
        return work.boxed()


def _options_of(named: dict[str, Any]) -> Options:
    op = "SUM"
    if "reduce_op" in named:
        op = OP_NAMES[dist.ReduceOp.RedOpType(named["reduce_op"].op())]
    timeout = None
    if named.get("timeout", 0) > 0:
        timeout = timedelta(milliseconds=named["timeout"])
    root = named.get("root_rank", 0)
    return Options(op, root, named.get("root_tensor", 0), timeout, named.get("async_op", True))
