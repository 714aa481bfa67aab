"""With `--replace-gloo`, gives oarlock's backend to a script that asks PyTorch for Gloo.

The groups still call themselves "gloo", because libraries choose what to do by that name.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from oarlock.compat import torch_world
from oarlock.compat.torch_group import ProcessGroup

_OLDEST_PYTORCH = "2.7"  # Before this release, functional collectives hang on a Python backend.
_BACKEND = "oarlock_for_gloo"  # PyTorch knows this name, but the script never sees it.


class GlooReplacement(ProcessGroup):
    """oarlock's process group, with Gloo's name."""

    advice = " (oarlock's backend stands in for Gloo; if Gloo can do this, drop --replace-gloo)"

    # Only Python gets this name. With it, DDP's C++ would look for Gloo's own objects.
    def name(self) -> str:
        return "gloo"

    _get_backend_name = name


def make_group(make: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Call `make`, which is PyTorch's `_new_process_group_helper`, but never for Gloo on CPU."""
    call = inspect.signature(make).bind(*arguments, **named)
    asked_for = call.arguments["backend"]
    config = c10d.BackendConfig(asked_for)
    backends = config.get_device_backend_map()
    if backends.get("cpu") != dist.Backend.GLOO:
        return make(*arguments, **named)
    if torch.__version__ < _OLDEST_PYTORCH:  # PyTorch's string compares as a version.
        raise RuntimeError(
            f"--replace-gloo needs PyTorch {_OLDEST_PYTORCH} or later, and this is "
            f"{torch.__version__}; upgrade PyTorch, or drop --replace-gloo"
        )

    dist.Backend.register_backend(_BACKEND, _create, extended_api=True, devices=["cpu"])
    others = [
        f"{device}:{backend}"
        for device, backend in backends.items()
        if backend != dist.Backend.GLOO and _is_available(backend)
    ]
    # PyTorch makes the backends in this order, and stops at one that is a whole group.
    call.arguments["backend"] = ",".join([*others, f"cpu:{_BACKEND}"])
    if not others:
        call.arguments["device_id"] = None  # It only makes an accelerator's backend connect early.
    group, store = make(*call.args, **call.kwargs)
    if isinstance(group, GlooReplacement):  # A rank that is not a member gets no group.
        c10d._world.pg_map[group] = asked_for, store
        c10d._world.pg_backend_config[group] = str(config)
    return group, store


def _is_available(backend: str) -> bool:
    """A script that names NCCL still runs on a host without GPUs, as long as it uses none."""
    return backend != "nccl" or bool(torch.cuda.is_available())


def _create(options: Any, _: object) -> ProcessGroup:
    return torch_world.create(options, GlooReplacement)
