"""The calls that scripts make, under Paddle's names."""

import copy
import os
from collections.abc import Sequence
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
from oarlock.train.nn.layer import Layer
from oarlock.train.optimizer import Optimizer
from oarlock.train.parallel import DataParallel

_runtimes: list[Runtime] = []


def current() -> Runtime:
    if not _runtimes:
        raise Error("call fleet.init() first")
    return _runtimes[0]


def init(
    role_maker: PaddleCloudRoleMaker | None = None,
    is_collective: bool = False,
    strategy: DistributedStrategy | None = None,
    log_level: str | int = "INFO",  # it has no effect
) -> None:
    """Finds this process's role. Outside a job it is a lone trainer that needs no server."""
    if role_maker is None:
        role_maker = PaddleCloudRoleMaker(is_collective)
    if not isinstance(role_maker, PaddleCloudRoleMaker):
        raise TypeError(f"role_maker must be a role maker, not {type(role_maker).__name__}")
    if is_collective and not role_maker._is_collective:
        raise ValueError("is_collective=True disagrees with the role maker; pass it to that too")
    _runtimes[:] = [Runtime(role_maker, _own_copy(strategy))]


def is_worker() -> bool:
    return current().seat.role == Role.WORKER


def is_server() -> bool:
    return current().seat.role == Role.SERVER


def is_first_worker() -> bool:
    return is_worker() and worker_index() == 0


def worker_index() -> int:
    """As in Paddle, this and `server_index` both give the process's index within its role."""
    return current().seat.number


def server_index() -> int:
    return current().seat.number


def worker_num() -> int:
    return current().seat.workers


def server_num() -> int:
    return len(current().seat.server_endpoints)


def node_num() -> int:
    """The addresses among the trainers' endpoints."""
    return len({endpoint(each)[0] for each in current().seat.worker_endpoints})


def worker_endpoints(to_string: bool = False) -> list[str] | str:
    return _listed(current().seat.worker_endpoints, to_string)


def server_endpoints(to_string: bool = False) -> list[str] | str:
    return _listed(current().seat.server_endpoints, to_string)


def distributed_optimizer(
    optimizer: Optimizer, strategy: DistributedStrategy | None = None
) -> DistributedOptimizer:
    """A strategy replaces that of `init`, and later changes to it have no effect."""
    runtime = current()
    if strategy is not None:
        if runtime.has_servers and runtime.model and strategy._mode != runtime.strategy._mode:
            raise ValueError(f"a job has one mode, and this one's is {runtime.strategy._mode}")
        runtime.strategy = _own_copy(strategy)
    return DistributedOptimizer(optimizer, runtime)


def distributed_model(model: Layer) -> DataParallel:
    """For collective training in eager mode."""
    runtime = current()
    if runtime.has_servers:
        raise Error("distributed_model needs fleet.init(is_collective=True), and no servers")
    sizes = runtime.strategy.fuse_grad_size_in_MB, runtime.strategy.last_comm_group_size_MB
    return DataParallel(model, None, *sizes, group=runtime.group())


def init_server(dirname: Path | None = None, var_names: Sequence[str] | None = None) -> None:
    """Listens. Tables come from a checkpoint if one is named, and else from trainer 0."""
    if isinstance(var_names, str):
        raise TypeError("var_names must be a list of names")
    current().init_server(os.path.abspath(dirname) if dirname else None, var_names)


def run_server() -> None:
    """Returns when the last trainer has left."""
    current().run_server()


def init_worker(scopes: Sequence[Scope] | None = None) -> None:
    """From now on the scope's parameters are the servers'."""
    if scopes is not None and len(scopes) != 1:
        raise ValueError("all of a trainer's programs share one scope; give only that")
    current().init_worker(scopes[0] if scopes else global_scope())


def stop_worker() -> None:
    """A trainer that exits without it has stopped all the same."""
    current().stop_worker()


def barrier_worker() -> None:
    """Waits for all trainers that have not stopped. They then have the same parameters."""
    current().barrier()


def save_persistables(
    executor: object, dirname: Path, main_program: Program | None = None, mode: int = 0
) -> None:
    """All tables and their optimizer state, atomically. One trainer's call is enough."""
    _check_mode(mode)
    current().save(os.path.abspath(dirname), getattr(main_program, "program", main_program))


def save(dirname: Path, feed: Sequence[Any] = (), fetch: Sequence[Any] = (), mode: int = 0) -> None:
    if feed or fetch:
        raise ValueError("oarlock saves tables, not programs for inference; drop feed and fetch")
    save_persistables(None, dirname, None, mode)


def load_model(path: Path, mode: int = 0) -> None:
    """Replaces all tables. With servers one trainer calls it, and then all `barrier_worker`."""
    _check_mode(mode)
    current().load(os.path.abspath(path))


def _check_mode(mode: int) -> None:
    if mode != 0:
        raise ValueError(f"mode {mode!r} is one of Paddle's partial saves; use 0, which has all")


def _listed(endpoints: list[str], to_string: bool) -> list[str] | str:
    return ",".join(endpoints) if to_string else list(endpoints)


def _own_copy(strategy: DistributedStrategy | None) -> DistributedStrategy:
    if not isinstance(strategy, DistributedStrategy | None):
        raise TypeError(f"strategy must be a DistributedStrategy, not {type(strategy).__name__}")
    return copy.deepcopy(strategy) or DistributedStrategy()
