"""The functions that scripts call, under Paddle's names. The work is done in runtime.py."""

import copy
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from oarlock.env.values import endpoint
from oarlock.errors import Error
from oarlock.fleet.optimizer import DistributedOptimizer
from oarlock.fleet.roles import PaddleCloudRoleMaker, Role
from oarlock.fleet.runtime import Runtime
from oarlock.fleet.strategy import DistributedStrategy
from oarlock.graph.program import Program
from oarlock.graph.scope import Scope, global_scope
from oarlock.train.files import Path
from oarlock.train.inference import InferenceModel, Variables
from oarlock.train.nn.layer import Layer
from oarlock.train.optimizer import Optimizer
from oarlock.train.parallel import DataParallel

_runtime: Runtime | None = None


def current() -> Runtime:
    """Return the Runtime that the latest `init` made."""
    if _runtime is None:
        raise Error("call fleet.init() first")
    return _runtime


def init(
    role_maker: PaddleCloudRoleMaker | None = None,
    is_collective: bool = False,
    strategy: DistributedStrategy | None = None,
    log_level: str | int = "INFO",
) -> None:
    """Find this process's role. Outside a job it is a lone trainer that needs no server.

    `log_level` has no effect.
    """
    global _runtime
    if role_maker is None:
        role_maker = PaddleCloudRoleMaker(is_collective)
    if not isinstance(role_maker, PaddleCloudRoleMaker):
        raise TypeError(f"role_maker must be a role maker, not {type(role_maker).__name__}")
    if is_collective and not role_maker._is_collective:
        raise ValueError("is_collective=True disagrees with the role maker; pass it to that too")
    _runtime = Runtime(role_maker, _own_copy(strategy))


def is_worker() -> bool:
    return current().role_info.role == Role.WORKER


def is_server() -> bool:
    return current().role_info.role == Role.SERVER


def is_first_worker() -> bool:
    return is_worker() and worker_index() == 0


def worker_index() -> int:
    """Return the process's index within its role. As in Paddle, `server_index` does the same."""
    return current().role_info.number


def server_index() -> int:
    return current().role_info.number


def worker_num() -> int:
    return current().role_info.workers


def server_num() -> int:
    return len(current().role_info.server_endpoints)


def node_num() -> int:
    """Return how many different hosts the trainers' endpoints name."""
    endpoints = map(endpoint, current().role_info.worker_endpoints)
    return len({host for host, _ in endpoints})


def worker_endpoints(to_string: bool = False) -> list[str] | str:
    return _format_endpoints(current().role_info.worker_endpoints, to_string)


def server_endpoints(to_string: bool = False) -> list[str] | str:
    return _format_endpoints(current().role_info.server_endpoints, to_string)


def distributed_optimizer(
    optimizer: Optimizer, strategy: DistributedStrategy | None = None
) -> DistributedOptimizer:
    """Wrap an optimizer, so that its `minimize` prepares programs for this job.

    A `strategy` replaces the one that `init` was given. It is copied, so later changes to it have
    no effect.
    """
    runtime = current()
    if strategy is not None:
        if runtime.has_servers and runtime.model and strategy._mode != runtime.strategy._mode:
            raise ValueError(f"a job has one mode, and this one's is {runtime.strategy._mode}")
        runtime.strategy = _own_copy(strategy)
    return DistributedOptimizer(optimizer, runtime)


def distributed_model(model: Layer) -> DataParallel:
    """Wrap a model for collective training in eager mode."""
    runtime = current()
    if runtime.has_servers:
        raise Error("distributed_model needs fleet.init(is_collective=True), and no servers")
    bucket_size = runtime.strategy.fuse_grad_size_in_MB
    last_bucket_size = runtime.strategy.last_comm_group_size_MB
    return DataParallel(model, None, bucket_size, last_bucket_size, group=runtime.group())


def init_server(dirname: Path | None = None, var_names: Sequence[str] | None = None) -> None:
    """Begin to listen for trainers.

    Tables are loaded from the checkpoint in `dirname`, all of them or only those in `var_names`.
    The other tables get their first values from trainer 0.
    """
    if isinstance(var_names, str):
        raise TypeError("var_names must be a list of names")
    folder = None
    if dirname:
        folder = os.path.abspath(dirname)
    current().init_server(folder, var_names)


def run_server() -> None:
    """Serve the trainers, and return when the last of them has left."""
    current().run_server()


def init_worker(scopes: Sequence[Scope] | None = None) -> None:
    """Connect to the servers. From then on, the scope's parameters take the servers' values."""
    if scopes is None:
        scopes = [global_scope()]
    if len(scopes) != 1:
        raise ValueError("all of a trainer's programs share one scope; give only that")
    current().init_worker(scopes[0])


def stop_worker() -> None:
    """Leave the servers. A trainer that exits without this call leaves them all the same."""
    current().stop_worker()


def barrier_worker() -> None:
    """Wait for all trainers that have not stopped. They then have the same parameters."""
    current().barrier()


def save_persistables(
    executor: object, dirname: Path, main_program: Program | None = None, mode: int = 0
) -> None:
    """Save all tables and their optimizer state, atomically. One trainer's call is enough."""
    _check_mode(mode)
    current().save(os.path.abspath(dirname), main_program)


def save(dirname: Path, feed: Sequence[Any] = (), fetch: Sequence[Any] = (), mode: int = 0) -> None:
    """Call `save_inference_model` if `feed` or `fetch` is given, and else `save_persistables`."""
    if feed or fetch:
        save_inference_model(None, dirname, feed, fetch, mode=mode)
    else:
        save_persistables(None, dirname, None, mode)


def save_inference_model(
    executor: object,
    dirname: Path,
    feeded_var_names: Variables,
    target_vars: Variables,
    main_program: Program | None = None,
    export_for_deployment: bool = True,
    mode: int = 0,
) -> None:
    """Save a checkpoint, and with it a model for `static.load_inference_model`.

    Every trainer must call this. `executor` and `export_for_deployment` have no effect.
    """
    _check_mode(mode)
    runtime = current()
    inference = InferenceModel(main_program, runtime.scope, feeded_var_names, target_vars)
    folder = os.path.abspath(dirname)
    runtime.on_first_trainer(partial(runtime.save, folder, main_program, inference))


def load_inference_model(path: Path, mode: int = 0) -> None:
    """Do the same as `load_model`, except that every trainer calls this, and needs no barrier."""
    _check_mode(mode)
    runtime = current()
    if runtime.has_servers:
        runtime.on_first_trainer(partial(load_model, path))
    else:
        load_model(path)


def load_model(path: Path, mode: int = 0) -> None:
    """Replace all tables with those of a checkpoint.

    In a job with servers, one trainer calls this, and then all trainers call `barrier_worker`.
    """
    _check_mode(mode)
    current().load(os.path.abspath(path))


def _check_mode(mode: int) -> None:
    if mode != 0:
        raise ValueError(f"mode {mode!r} is one of Paddle's partial saves; use 0, which has all")


def _format_endpoints(endpoints: list[str], to_string: bool) -> list[str] | str:
    if to_string:
        return ",".join(endpoints)
    return list(endpoints)


def _own_copy(strategy: DistributedStrategy | None) -> DistributedStrategy:
    if strategy is None:
        return DistributedStrategy()
    if not isinstance(strategy, DistributedStrategy):
        raise TypeError(f"strategy must be a DistributedStrategy, not {type(strategy).__name__}")
    return copy.deepcopy(strategy)
