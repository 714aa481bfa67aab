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
from oarlock.graph.program import Program, Variable
from oarlock.train.optimizer import Optimizer

_NEEDS_A_PROGRAM = "parameter servers train programs; call enable_static() before making the model"


class DistributedOptimizer:
    """All else is the wrapped optimizer's."""

    def __init__(self, optimizer: Optimizer, runtime: Runtime) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"expected an optimizer, not {type(optimizer).__name__}")
        self._optimizer = optimizer
        self._runtime = runtime

    def __getattr__(self, name: str) -> Any:
        if name in ("step", "apply_gradients") and self._runtime.has_servers:
            raise Error(f"{_NEEDS_A_PROGRAM}, and use minimize")
        return getattr(vars(self).get("_optimizer"), name)

    def minimize(
        self,
        loss: Any,
        startup_program: Program | Sequence[Program] | None = None,
        parameter_list: Iterable[Any] | None = None,
        no_grad_set: Iterable[Any] | None = None,
    ) -> tuple[list[Any], list[tuple[Any, Any]]]:
        """Of several losses, those of one program are added up. Nothing connects yet."""
        losses, runtime = list(loss) if isinstance(loss, list | tuple) else [loss], self._runtime
        if not losses:
            raise ValueError("minimize needs at least one loss")
        if not all(isinstance(each, Variable) for each in losses):
            if runtime.has_servers:
                raise Error(_NEEDS_A_PROGRAM)
            return self._optimizer.minimize(losses[0])
        if runtime.has_begun:
            raise Error("the tables are fixed by init_server and init_worker; minimize before them")
        dumps = runtime.strategy.trainer_desc_configs
        if (dumps["dump_fields"] or dumps["dump_param"]) and not dumps["dump_fields_path"]:
            raise ValueError("dump_fields and dump_param need a dump_fields_path")

        by_program: dict[Program, list[Variable]] = {}
        for each in losses:
            by_program.setdefault(program.program_of(each), []).append(each)
        startups = startup_program if isinstance(startup_program, Sequence) else None
        chosen = list(parameter_list or self._optimizer._parameters)
        ops, pairs = [], []
        for main, parts in by_program.items():
            position = next(n for n, each in enumerate(losses) if each is parts[0])
            startup: Any = startups[position] if startups else startup_program
            with program.program_guard(main, startup):
                total = (
                    functools.reduce(operator.add, [p.sum() for p in parts])
                    if parts[1:]
                    else parts[0]
                )
                pairs += (found := append_backward(total, chosen or None, no_grad_set))
                ops += self._rewrite(main, found, passes.per_sample(total, main.global_block()))
        return ops, pairs

    def _rewrite(self, main: Program, pairs: passes.Pairs, batch: Variable | None) -> list[Any]:
        runtime, seat, block = self._runtime, self._runtime.seat, main.global_block()
        before, mode = len(block.ops), runtime.strategy._mode
        for weight, _ in pairs if runtime.has_servers else ():
            known = runtime.model.get(weight.name)
            if known and known.optimizer not in (None, self._optimizer):
                raise ValueError(
                    f"on the servers {weight.name} has one optimizer; minimize both losses with it"
                )
        runtime.model.add(main, self._optimizer, {weight.name for weight, _ in pairs})
        if runtime.has_servers:
            runtime.model.check_sizes(len(seat.server_endpoints))
        if pairs and not runtime.has_servers:
            if seat.workers > 1:
                runtime.check_launched()
                passes.add_averaging(block, program.default_startup_program().global_block(), pairs)
            self._optimizer.apply_gradients(pairs)
        elif pairs and mode == GEO:
            self._optimizer.apply_gradients(pairs)
            passes.add_geo_send(block, pairs, runtime.worker)
        elif pairs:
            passes.add_send(block, pairs, batch, runtime.worker)
        main._fleet_opt = copy.deepcopy(dict(runtime.strategy.trainer_desc_configs))
        main._fleet_opt |= {"mpi_size": seat.workers, "mpi_rank": seat.number}
        main.recorder = Dumper(seat.number, batch)
        return block.ops[before:]
