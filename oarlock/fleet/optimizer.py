"""An optimizer whose `minimize` prepares a program for the job's way of training."""

import copy
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from oarlock.errors import Error
from oarlock.fleet import passes
from oarlock.fleet.dumps import Dumper
from oarlock.fleet.runtime import Runtime
from oarlock.fleet.strategy import GEO
from oarlock.graph import program
from oarlock.graph.backward import append_backward
from oarlock.graph.program import Block, Program, Variable
from oarlock.train.optimizer import Optimizer

_NEEDS_A_PROGRAM = "parameter servers train programs; call enable_static() before making the model"


class DistributedOptimizer:
    """Wraps an optimizer. Every attribute but `minimize` is the wrapped optimizer's."""

    def __init__(self, optimizer: Optimizer, runtime: Runtime) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"expected an optimizer, not {type(optimizer).__name__}")
        self._optimizer = optimizer
        self._runtime = runtime

    def __getattr__(self, name: str) -> Any:
        if name in ("step", "apply_gradients") and self._runtime.has_servers:
            raise Error(f"{_NEEDS_A_PROGRAM}, and use minimize")
        # A copy under construction has no attributes yet, and `self._optimizer` would recurse.
        return getattr(vars(self).get("_optimizer"), name)

    def minimize(
        self,
        loss: Any,
        startup_program: Program | Sequence[Program] | None = None,
        parameter_list: Iterable[Any] | None = None,
        no_grad_set: Iterable[Any] | None = None,
    ) -> tuple[list[Any], list[tuple[Any, Any]]]:
        """Add the backward pass and the job's update to the loss's program. Nothing connects yet.

        `loss` may be a list, and then the losses of each program are added up. Returns the ops of
        the update, and each parameter with its gradient.
        """
        losses = [loss]
        if isinstance(loss, list | tuple):
            losses = list(loss)
        if not losses:
            raise ValueError("minimize needs at least one loss")
        is_eager = not all(isinstance(each, Variable) for each in losses)
        if is_eager:
            if self._runtime.has_servers:
                raise Error(_NEEDS_A_PROGRAM)
            return self._optimizer.minimize(losses[0])
        self._check_can_minimize()

        positions_by_program: dict[Program, list[int]] = {}
        for position, each in enumerate(losses):
            positions_by_program.setdefault(program.program_of(each), []).append(position)
        parameters = list(parameter_list or self._optimizer._parameters)
        all_ops = []
        all_pairs = []
        for main, positions in positions_by_program.items():
            startup: Any = startup_program
            if isinstance(startup, Sequence) and startup:  # Each loss has its own.
                startup = startup[positions[0]]
            with program.program_guard(main, startup):
                total = _add_up([losses[position] for position in positions])
                pairs = append_backward(total, parameters or None, no_grad_set)
                batch = passes.find_batch(total, main.global_block())
                all_ops += self._rewrite(main, pairs, batch)
                all_pairs += pairs
        return all_ops, all_pairs

    def _check_can_minimize(self) -> None:
        if self._runtime.has_begun:
            raise Error("the tables are fixed by init_server and init_worker; minimize before them")
        dumps = self._runtime.strategy.trainer_desc_configs
        if (dumps["dump_fields"] or dumps["dump_param"]) and not dumps["dump_fields_path"]:
            raise ValueError("dump_fields and dump_param need a dump_fields_path")

    def _rewrite(self, main: Program, pairs: passes.Pairs, batch: Variable | None) -> list[Any]:
        """Add the update to a program that has its backward pass, and return the new ops."""
        role_info = self._runtime.role_info
        mode = self._runtime.strategy._mode
        block = main.global_block()
        ops_before = len(block.ops)
        self._add_to_model(main, pairs)
        if pairs:
            self._add_update(block, pairs, batch, mode)
        main._fleet_opt = copy.deepcopy(dict(self._runtime.strategy.trainer_desc_configs))
        main._fleet_opt |= {"mpi_size": role_info.workers, "mpi_rank": role_info.number}
        main.recorder = Dumper(role_info.number, batch)
        return block.ops[ops_before:]

    def _add_to_model(self, main: Program, pairs: passes.Pairs) -> None:
        runtime = self._runtime
        trained = [weight.name for weight, _ in pairs]
        if runtime.has_servers:
            for name in trained:
                known = runtime.model.get(name)
                if known is not None and known.optimizer not in (None, self._optimizer):
                    raise ValueError(
                        f"on the servers {name} has one optimizer; minimize both losses with it"
                    )
        runtime.model.add(main, self._optimizer, set(trained))
        if runtime.has_servers:
            runtime.model.check_sizes(len(runtime.role_info.server_endpoints))

    def _add_update(
        self, block: Block, pairs: passes.Pairs, batch: Variable | None, mode: str
    ) -> None:
        runtime = self._runtime
        if not runtime.has_servers:
            if runtime.role_info.workers > 1:
                runtime.check_launched()
                passes.add_averaging(block, program.default_startup_program().global_block(), pairs)
            self._optimizer.apply_gradients(pairs)
        elif mode == GEO:
            self._optimizer.apply_gradients(pairs)
            passes.add_geo_send(block, pairs, runtime.worker)
        else:
            passes.add_send(block, self._optimizer._clipped(pairs), batch, runtime.worker)


def _add_up(losses: list[Variable]) -> Variable:
    """Return a single loss as it is, and otherwise the sum of all elements of all losses."""
    if len(losses) == 1:
        return losses[0]
    total: Variable = functools.reduce(operator.add, [loss.sum() for loss in losses])
    return total
