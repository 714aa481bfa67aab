"""With `--replace-gloo`, gives oarlock's backend to a script that asks PyTorch for Gloo.

The groups still call themselves "gloo", because libraries choose what to do by that name.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils import dlpack

from oarlock import interrupts
from oarlock.compat import torch_world
from oarlock.compat.torch_group import Plan, ProcessGroup, as_list, collective
from oarlock.compat.torch_work import Work
from oarlock.errors import CollectiveMismatch, CollectiveTimeout, PeerLost
from oarlock.kernels.arrays.host import Array, as_array
from oarlock.kernels.cancellation import GroupDropped
from oarlock.kernels.peers.monitor import Timeout
from oarlock.rendezvous.store.wait import check_timeout

_OLDEST_PYTORCH = "2.7"  # Before this release, functional collectives hang on a Python backend.
_BACKEND = "oarlock_for_gloo"  # PyTorch knows this name, but the script never sees it.
_ADVICE = "oarlock's backend is standing in for Gloo; if Gloo can do this, drop --replace-gloo"


def make_group(make: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Call `make`, which is PyTorch's `_new_process_group_helper`, but never for Gloo on CPU."""
    call = inspect.signature(make).bind(*arguments, **named)
    asked_for = call.arguments["backend"]
    config = c10d.BackendConfig(asked_for)
    if config.get_device_backend_map().get("cpu") != dist.Backend.GLOO:
        return make(*arguments, **named)
    if torch.__version__ < _OLDEST_PYTORCH:  # PyTorch's string compares as a version.
        raise RuntimeError(
            f"--replace-gloo needs PyTorch {_OLDEST_PYTORCH} or later, and this is "
            f"{torch.__version__}; upgrade PyTorch, or drop --replace-gloo"
        )

    dist.Backend.register_backend(_BACKEND, _create, extended_api=True, devices=["cpu"])
    call.arguments["backend"] = dist.Backend(_BACKEND)
    call.arguments["device_id"] = None  # It only makes an accelerator's backend connect early.
    group, store = make(*call.args, **call.kwargs)
    if isinstance(group, GlooReplacement):  # A rank that is not a member gets no group.
        c10d._world.pg_map[group] = asked_for, store
        c10d._world.pg_backend_config[group] = str(config)
    return group, store


def _create(options: Any, _: object) -> ProcessGroup:
    with _errors_for_gloo():
        group = torch_world.create(options, GlooReplacement)
    group.set_timeout(options.timeout)
    return group


@contextlib.contextmanager
def _errors_for_gloo() -> Iterator[None]:
    """Raise errors that a script which was written for Gloo can catch, and its user can act on."""
    try:
        yield
    except Exception as error:
        if interrupts.is_interrupt(error):
            raise
        if isinstance(error, CollectiveMismatch | CollectiveTimeout | PeerLost | GroupDropped):
            # The job is at fault here, so going back to Gloo would not help.
            kind: type = type(error)
            error.__class__ = _with_runtime_error(kind)
            raise
        if isinstance(error, TimeoutError):  # The script has given `wait` a timeout.
            raise RuntimeError(f"timed out: {error}") from None
        raise RuntimeError(f"{error} ({_ADVICE})") from error


@functools.cache
def _with_runtime_error(kind: type) -> Any:
    """Return a kind of error that is also a RuntimeError, as Gloo's errors are."""
    if issubclass(kind, RuntimeError):
        return kind
    # It keeps its name, by which the agent knows a victim. A pickle finds only `kind` by that name.
    members = {"__module__": kind.__module__, "__reduce__": lambda error: (kind, error.args)}
    return type(kind.__name__, (kind, RuntimeError), members)


class GlooReplacement(ProcessGroup):
    """oarlock's process group, with Gloo's name and with what callers expect of that name."""

    supports_splitting = False

    # Only Python gets this name. With it, DDP's C++ would look for Gloo's own objects.
    def name(self) -> str:
        return "gloo"

    _get_backend_name = name

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device("cpu")]

    def _get_backend(self, device: Any) -> "GlooReplacement":
        """Gloo's groups have a backend object for each device. This group is its own."""
        if device.type != "cpu":
            raise RuntimeError(f"the group has no backend for {device.type} ({_ADVICE})")
        return self

    @property
    def options(self) -> Any:
        options = dist.ProcessGroupGloo._Options()
        options._timeout = timedelta(seconds=self.group._state.members.timeout.seconds)
        return options

    def set_timeout(self, timeout: timedelta) -> None:
        """Each group has a timeout of its own. Lightning makes one that waits for years."""
        self.group._state.members.timeout = Timeout(check_timeout(timeout.total_seconds()))

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Wait in a barrier with this timeout. The error always names every absent rank."""
        self._barrier_within(timeout or self.options._timeout).wait()

    @functools.partial(collective, name="monitored_barrier")
    def _barrier_within(self, timeout: timedelta) -> Plan:
        members = self.group._state.members
        limit = Timeout(check_timeout(timeout.total_seconds()))

        def barrier() -> None:
            usual = members.timeout
            try:
                members.timeout = limit
                self.group.barrier()
            finally:
                members.timeout = usual

        return Plan([], barrier)

    @collective
    def allgather_coalesced(self, *arguments: Any) -> Plan:
        raise TypeError("all_gather_coalesced is not supported")

    def _views(self, tensors: Any) -> list[Array]:
        # Scripts often receive a scalar in a tensor of shape [1], and Gloo lets them.
        return [np.atleast_1d(_view(tensor)) for tensor in as_list(tensors)]

    def _make_call(
        self, name: str, start: Callable[..., Work], arguments: Any, named: dict[str, Any]
    ) -> Work:
        with _errors_for_gloo():
            work = super()._make_call(name, start, arguments, named)
        work.errors = _errors_for_gloo
        return work


def _view(tensor: Any) -> Array:
    if not tensor.is_cpu:
        raise TypeError(f"the tensor is on {tensor.device}, and only CPU tensors are supported")
    if tensor.layout != torch.strided:
        raise TypeError("sparse tensors are not supported")
    tensor = tensor.detach()
    if type(tensor) is torch.Tensor:  # A subclass may have no memory of its own.
        # A tensor that NumPy has viewed can never be resized. So NumPy gets an alias instead.
        tensor = dlpack.from_dlpack(dlpack.to_dlpack(tensor))
    return as_array(tensor)
