"""One program on several places of one process, each with its share of the batch."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from oarlock.graph import devices, randomness
from oarlock.graph.devices import Place
from oarlock.graph.ops.collective import COMMUNICATING
from oarlock.graph.parts import span
from oarlock.graph.program import OPTIMIZE, Operator, Program, Variable
from oarlock.graph.rules import UNKNOWN
from oarlock.graph.running import Run, batch_size, checked_feed, variable_in
from oarlock.graph.scope import Scope

Feed = Mapping[str, Any]


class CompiledProgram:
    def __init__(self, program_or_graph: Program, build_strategy: object = None) -> None:
        if not isinstance(program_or_graph, Program):
            raise TypeError(f"expected a Program, not {type(program_or_graph).__name__}")
        self.program = program_or_graph
        self.places: list[Place] = []

    def with_data_parallel(
        self,
        loss_name: str | None = None,
        build_strategy: object = None,
        exec_strategy: object = None,
        share_vars_from: object = None,
        places: Sequence[Place | str] | None = None,
    ) -> "CompiledProgram":
        """The strategies have no effect, and all programs in a scope share their variables."""
        block = self.program.global_block()
        if loss_name is not None:
            variable_in(block, loss_name, "take as the loss")
        if self.program.layout or any(each.op in COMMUNICATING for each in block.ops):
            raise ValueError("a program with collectives runs on ranks, not on several places")
        self.places = [devices.current()] if places is None else list(map(devices.as_place, places))
        if not self.places:
            raise ValueError("places must name at least one")
        if len(self.places) > 1 and any(each.table for each in block.vars.values()):
            raise ValueError("a program with sparse tables runs on one place; use more trainers")
        return self

    def _run(self, feed: Feed | Sequence[Feed], fetches: list[Variable], scope: Scope) -> list[Any]:
        """Gradients are averaged, weighted by each place's rows. Other fetches are joined."""
        block = self.program.global_block()
        each_does = [operator for operator in block.ops if operator.role != OPTIMIZE]
        shares = self._shares(feed)
        runs = [Run(p, scope, share) for p, share in zip(self.places, shares, strict=True)]
        once = {name for name, v in block.vars.items() if v.persistable or v.role == OPTIMIZE}
        runs[0].require(block.ops, fetches)
        for run in runs[1:]:
            run.require(each_does, [each for each in fetches if each.name not in once])
        seeds = randomness.generator().integers(1 << 63, size=len(runs))
        with ThreadPoolExecutor(len(runs), "oarlock-place") as pool:
            list(pool.map(_work, runs, [each_does] * len(runs), seeds))

        first, rows = runs[0], np.array([batch_size(share) for share in shares])
        with first.place.entered():
            for name, each in block.vars.items():
                if each.primal is not None and each.primal.persistable and name in first.values:
                    parts = (first.place.hold(run.values[name]) for run in runs)
                    weights = (rows / rows.sum()).tolist()
                    first.values[name] = sum(p * w for p, w in zip(parts, weights, strict=True))
                    once.add(name)
            first.do([operator for operator in block.ops if operator.role == OPTIMIZE])
            return [
                first.values[each.name] if each.name in once else _joined(runs, each.name)
                for each in fetches
            ]

    def _shares(self, feed: Feed | Sequence[Feed]) -> list[dict[str, Any]]:
        block, count = self.program.global_block(), len(self.places)
        if isinstance(feed, Mapping):
            whole = {}
            for name, value in feed.items():
                variable = variable_in(block, name, "feed")
                whole[name] = checked_feed(variable, value, (UNKNOWN, *variable._shape[1:]))
                if len(whole[name]) < count:
                    raise ValueError(f"the feed {name!r} has fewer rows than the {count} places")
            feed = [
                {name: array[span(len(array), part, count)] for name, array in whole.items()}
                for part in range(count)
            ]
        if len(feed) != count:
            raise ValueError(f"a list of feeds needs one for each of {count} places")
        variables = {name: variable_in(block, name, "feed") for share in feed for name in share}
        return [
            {k: checked_feed(variables[k], v, variables[k]._shape) for k, v in share.items()}
            for share in feed
        ]


def _work(run: Run, operators: Sequence[Operator], seed: int) -> None:
    randomness.own.generator = np.random.default_rng(seed)  # as threads draw in no fixed order
    run.do(operators)


def _joined(runs: Sequence[Run], name: str) -> Any:
    place = runs[0].place
    parts = [place.hold(run.values[name]) for run in runs]
    return place.library.concatenate([part if part.ndim else part.reshape(1) for part in parts])
