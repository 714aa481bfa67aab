"""This module builds the `paddle` package out of oarlock's own functions and classes.

None of Paddle's module paths exists as a file. `_table` lists the names that each path offers, and
`install` makes a module object for each path. Any other path or name raises an error that says
that oarlock does not provide it.
"""

import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

import oarlock
from oarlock import fleet, train
from oarlock.compat.paddle import (
    auto_parallel,
    collectives,
    datasets,
    fluid,
    groups,
    guards,
    spawning,
    tensors,
    workers,
)
from oarlock.graph import program
from oarlock.train import io, metric, nn, optimizer, regularizer, static

_DTYPES = "bool uint8 int8 int16 int32 int64 float16 float32 float64"
_VERSION = "3.3.1"  # This is the release of Paddle whose behaviour compat follows.


def _names(module: ModuleType, only: str = "") -> dict[str, Any]:
    """Return a module's public names and their values, or just the space-separated names `only`."""
    names = only.split() or module.__all__
    return {name: getattr(module, name) for name in names}


def _table() -> dict[str, dict[str, Any]]:
    """Return the contents of each module, by its path below `paddle`.

    A package must come before its submodules, because `install` goes through them in order.
    """
    places = _names(fluid, "CPUPlace CUDAPlace is_compiled_with_cuda")
    custom_devices = _names(fluid, "is_compiled_with_custom_device")
    programs = {
        **_names(static, "CompiledProgram Executor Program Scope Variable cpu_places cuda_places"),
        **_names(static, "default_main_program default_startup_program global_scope"),
        **_names(static, "scope_guard"),
        **_names(fluid, "BuildStrategy ExecutionStrategy data"),
        **_names(guards, "program_guard"),
    }
    unique_name = {"generate": program.unique_name, "guard": program.unique_name_guard}
    sharding = _names(static, "ProcessMesh shard_tensor")
    table = {
        "": {
            **_names(train),
            **_names(tensors, "mean"),
            **places,
            **custom_devices,
            **{name: tensors.dtype_of(np.dtype(name)) for name in _DTYPES.split()},
            **_names(fluid, "get_flags set_flags"),
            "__version__": _VERSION,
        },
        "device": {**_names(train, "get_device set_device"), **places, **custom_devices},
        "framework": _names(train, "ParamAttr"),
        "io": _names(io),
        "linalg": _names(train, "matmul norm"),
        "metric": _names(metric),
        "nn": {**_names(nn), "Conv1D": _Conv1D},
        "nn.functional": _names(nn.functional),
        "nn.initializer": _names(nn.initializer),
        "optimizer": _names(optimizer),
        "optimizer.lr": _names(optimizer.lr),
        "pir_utils": {"IrGuard": program.static_guard},
        "regularizer": _names(regularizer),
        "static": {
            **programs,
            **_names(static, "append_backward auc load save setitem"),
            **_names(static, "load_inference_model save_inference_model"),
        },
        "static.nn": {**_names(static, "fc"), **_names(fluid, "embedding sparse_embedding")},
        "utils": {},
        "utils.unique_name": unique_name,
        "version": {"full_version": _VERSION},
        "distributed": {
            **_names(groups),
            **_names(collectives),
            **_names(datasets),
            **_names(static, "ProcessMesh Replicate Shard"),
            **_names(auto_parallel, "reshard shard_tensor"),
        },
        "distributed.spawn": _names(spawning),
        "distributed.fleet": {
            **_names(fleet),
            **_names(datasets),
            **_names(workers, "init_worker stop_worker"),
            "is_heter_worker": lambda: False,
            "local_rank": lambda: oarlock.ParallelEnv().local_rank,
            "rank": fleet.worker_index,
            "nranks": fleet.worker_num,
            "world_size": fleet.worker_num,
        },
        "distributed.fleet.base": {},
        "distributed.fleet.base.distributed_strategy": _names(fleet, "DistributedStrategy"),
        "distributed.fleet.base.role_maker": _names(
            fleet, "PaddleCloudRoleMaker Role UserDefinedRoleMaker"
        ),
        "distributed.fleet.data_generator": _names(
            fleet, "MultiSlotDataGenerator MultiSlotStringDataGenerator"
        ),
        "distributed.fleet.auto": sharding,
        "distributed.auto_parallel": sharding,
        "distributed.auto_parallel.completion": _names(auto_parallel, "Completer"),
        "distributed.auto_parallel.dist_context": _names(auto_parallel, "DistributedContext"),
        "distributed.auto_parallel.partitioner": _names(auto_parallel, "Partitioner"),
    }
    # Paddle renamed `paddle.fluid` to `paddle.base`, and scripts use both names.
    for root in "fluid", "base":
        table |= {
            root: {**programs, **places, **_names(train, "ParamAttr")},
            f"{root}.backward": _names(static, "append_backward"),
            f"{root}.core": {**places, **fluid.CORE, "Scope": static.Scope},
            f"{root}.layers": {
                **_names(nn.functional, "relu softmax square_error_cost"),
                **fluid.LAYERS,
            },
            f"{root}.optimizer": _names(optimizer),
            f"{root}.unique_name": unique_name,
        }
    return table


def _not_provided(name: str) -> str:
    return (
        f"oarlock does not provide {name}; run the script on Paddle itself, without oarlock.compat"
    )


def _refuse_attribute(module: str, name: str) -> Any:
    """Serve as each module's `__getattr__`, which Python calls for a name that the module lacks."""
    raise AttributeError(_not_provided(f"{module}.{name}"))


class _Conv1D:
    """Some models import this layer without using it, so only making one is refused."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        raise NotImplementedError(_not_provided("paddle.nn.Conv1D"))


class _ImportRefuser:
    """This import hook explains why a module such as `paddle.vision` cannot be imported.

    It also answers `from paddle import vision`, because Python tries to import a submodule when it
    finds no attribute. The modules that exist never reach the hook, as they are in `sys.modules`.
    """

    def find_spec(self, name: str, *_: object) -> None:
        if name.startswith("paddle."):
            raise ModuleNotFoundError(_not_provided(name))


def install() -> None:
    """Put `paddle` and all of its submodules into `sys.modules`."""
    tensors.install()
    guards.install()
    for path, names in _table().items():
        name = f"paddle.{path}".rstrip(".")
        module = ModuleType(name)
        module.__spec__ = ModuleSpec(name, None, is_package=True)
        module.__path__ = []
        vars(module).update(names, __getattr__=partial(_refuse_attribute, name))
        sys.modules[name] = module
        if path:
            parent, _, last = name.rpartition(".")
            setattr(sys.modules[parent], last, module)
    # As in Paddle, `paddle.distributed.spawn` is a module in an import statement, but a function
    # when it is used as an attribute.
    vars(sys.modules["paddle.distributed"])["spawn"] = spawning.spawn
    optimizer.Adam._sparse_steps_ahead = 1
    sys.meta_path.insert(0, _ImportRefuser())
