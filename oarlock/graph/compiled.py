"""Runs one program on several places of one process, each with its share of the batch.

Each place runs the forward and backward ops in a thread of its own. The first place then averages
the gradients, and runs the optimizer's ops once.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from oarlock.graph import devices, randomness
from oarlock.graph.devices import Place
from oarlock.graph.ops.batch_norm import running_statistics
from oarlock.graph.ops.collective import COMMUNICATING
from oarlock.graph.ops.metrics import BUCKET_COUNTS
from oarlock.graph.parts import span
from oarlock.graph.program import OPTIMIZE, Operator, Program, Variable, is_parameter_gradient
from oarlock.graph.rules import UNKNOWN
from oarlock.graph.running import Feed, Run, batch_size, checked_feed, variable_in
from oarlock.graph.scope import Scope


class CompiledProgram:
    """Wraps a program so that it can run on several places. Despite the name, nothing is compiled.

    Until `with_data_parallel` is called, it runs like the plain program.
    """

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
        """Choose the places that share each batch, and return this object.

        The strategies have no effect. Nor does `share_vars_from`, because all programs that run in
        one scope share their variables.
        """
        block = self.program.global_block()
        if loss_name is not None:
            variable_in(block, loss_name, "take as the loss")
        if self.program.layout or any(each.op in COMMUNICATING for each in block.ops):
            raise ValueError("a program with collectives runs on ranks, not on several places")
        if places is None:
            places = [devices.current()]
        self.places = [devices.as_place(each) for each in places]
        if not self.places:
            raise ValueError("places must name at least one")
        if len(self.places) > 1 and any(each.table for each in block.vars.values()):
            raise ValueError("a program with sparse tables runs on one place; use more trainers")
        if len(self.places) > 1 and any(each.op is BUCKET_COUNTS for each in block.ops):
            raise ValueError("static.auc counts on one place; use more ranks, or metric.Auc")
        return self

    def _run(self, feed: Feed | Sequence[Feed], fetches: list[Variable], scope: Scope) -> list[Any]:
        """Run the program once, and return the fetched arrays.

        Parameters, their gradients and the optimizer's results have one value. Any other fetch
        joins the values of all places along axis 0.
        """
        block = self.program.global_block()
        parallel_ops = [operator for operator in block.ops if operator.role != OPTIMIZE]
        optimizer_ops = [operator for operator in block.ops if operator.role == OPTIMIZE]
        feeds = self._feed_for_each_place(feed)
        runs = [Run(place, scope, own) for place, own in zip(self.places, feeds, strict=True)]
        first = runs[0]

        first.load_inputs(block.ops, fetches)
        parallel_fetches = [each for each in fetches if _is_computed_by_every_place(each)]
        for run in runs[1:]:
            run.load_inputs(parallel_ops, parallel_fetches)
        _execute_in_threads(runs, parallel_ops)
        # Every place has stored its own running statistics, in any order. The first one's count.
        for name in running_statistics(self.program):
            scope[name] = first.values[name]

        with first.place.entered():
            rows = np.array([batch_size(each) for each in feeds])
            for name, variable in block.vars.items():
                if is_parameter_gradient(variable) and name in first.values:
                    first.values[name] = _averaged(runs, name, rows)
            first.execute(optimizer_ops)
            return [_fetched(runs, each) for each in fetches]

    def _feed_for_each_place(self, feed: Feed | Sequence[Feed]) -> list[dict[str, Any]]:
        """Return a checked feed for each place, from one feed to split or from a list of feeds."""
        if isinstance(feed, Mapping):
            feed = self._split(feed)
        if len(feed) != len(self.places):
            raise ValueError(f"a list of feeds needs one for each of {len(self.places)} places")
        return [self._checked(each) for each in feed]

    def _split(self, feed: Feed) -> list[Feed]:
        """Cut each of a feed's values along axis 0, into one part for each place."""
        count = len(self.places)
        feeds: list[dict[str, Any]] = [{} for _ in range(count)]
        for name, value in feed.items():
            variable = variable_in(self.program.global_block(), name, "feed")
            # A declared number of rows applies to each part, and not to the whole.
            whole = checked_feed(variable, value, (UNKNOWN, *variable._shape[1:]))
            if len(whole) < count:
                raise ValueError(f"the feed {name!r} has fewer rows than the {count} places")
            for part in range(count):
                feeds[part][name] = whole[span(len(whole), part, count)]
        return list(feeds)

    def _checked(self, feed: Feed) -> dict[str, Any]:
        arrays = {}
        for name, value in feed.items():
            variable = variable_in(self.program.global_block(), name, "feed")
            arrays[name] = checked_feed(variable, value, variable._shape)
        return arrays


def _is_computed_by_every_place(variable: Variable) -> bool:
    return not variable.persistable and variable.role != OPTIMIZE


def _execute_in_threads(runs: Sequence[Run], operators: Sequence[Operator]) -> None:
    def execute(run: Run, seed: int) -> None:
        randomness.seed_thread(seed)
        run.execute(operators)

    seeds = randomness.generator().integers(1 << 63, size=len(runs))
    with ThreadPoolExecutor(len(runs), "oarlock-place") as pool:
        list(pool.map(execute, runs, seeds))  # Reading the results raises any thread's error.


def _averaged(runs: Sequence[Run], name: str, rows: Any) -> Any:
    """Return the mean of the places' values, each weighted by its rows, in the first place."""
    place = runs[0].place
    weights = (rows / rows.sum()).tolist()
    pairs = zip(runs, weights, strict=True)
    return sum(place.hold(run.values[name]) * weight for run, weight in pairs)


def _fetched(runs: Sequence[Run], variable: Variable) -> Any:
    """Return a variable's one value, or the values of all places joined along axis 0."""
    first = runs[0]
    if is_parameter_gradient(variable) or not _is_computed_by_every_place(variable):
        return first.values[variable.name]
    xp = first.place.library
    parts = [first.place.hold(run.values[variable.name]) for run in runs]
    return xp.concatenate([xp.atleast_1d(part) for part in parts])
