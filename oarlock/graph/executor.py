"""Runs programs."""

from collections.abc import Mapping, Sequence
from typing import Any

from oarlock.graph import devices
from oarlock.graph.compiled import CompiledProgram, Feed
from oarlock.graph.devices import Place
from oarlock.graph.program import Program, Variable, default_main_program
from oarlock.graph.running import Run, batch_size, checked_feed, variable_in
from oarlock.graph.scope import Scope, global_scope
from oarlock.graph.tensor import Tensor

LABELS = frozenset({"ins_id", "ins_content"})  # any feed may name its samples, for a recorder


class Executor:
    def __init__(self, place: Place | str | None = None) -> None:
        self.place = devices.as_place(place) if place else devices.current()

    def run(
        self,
        program: Program | CompiledProgram | None = None,
        feed: Feed | Sequence[Feed] | None = None,
        fetch_list: Sequence[Variable | str] | Variable | str | None = None,
        *,
        scope: Scope | None = None,
        return_numpy: bool = True,
        use_program_cache: bool = False,  # it has no effect
    ) -> list[Any]:
        """Runs every op, and returns a copy of each fetched variable's last value."""
        compiled = program if isinstance(program, CompiledProgram) else None
        program = compiled.program if compiled else program or default_main_program()
        if not isinstance(program, Program):
            raise TypeError(f"expected a Program, not {type(program).__name__}")
        block, scope = program.global_block(), global_scope() if scope is None else scope
        wanted = [fetch_list] if isinstance(fetch_list, Variable | str) else fetch_list or []
        fetches = [variable_in(block, each, "fetch") for each in wanted]
        if scope._before_run:
            scope._before_run()
        recorder, whole_feed = program.recorder, {}
        recorded = recorder.wanted(program) if recorder else []
        if isinstance(feed, Mapping):
            whole_feed = {getattr(key, "name", key): value for key, value in feed.items()}
            feed = {k: v for k, v in feed.items() if k not in LABELS or k in block.vars}
            _check_labels(whole_feed)
        if compiled and compiled.places:
            arrays = compiled._run(feed or {}, fetches + recorded, scope)
        else:
            arrays = self._run(program, feed or {}, fetches + recorded, scope)
        if recorder:
            pairs = zip(recorded, arrays[len(fetches) :], strict=True)
            recorder.record(program, {v.name: devices.to_host(a) for v, a in pairs}, whole_feed)
        arrays = arrays[: len(fetches)]
        if return_numpy:
            return [Tensor(x).numpy() for x in arrays]
        return [Tensor(devices.place_of(x).copy(x, x.dtype)) for x in arrays]

    def close(self) -> None:
        """It holds nothing."""

    def _run(self, program: Program, feed: Any, fetches: list[Variable], scope: Scope) -> list[Any]:
        if not isinstance(feed, Mapping):
            raise TypeError(f"feed must map names to arrays, not be a {type(feed).__name__}")
        block, layout, arrays = program.global_block(), program.layout, {}
        for key, value in feed.items():
            variable = variable_in(block, key, "feed")
            name = variable.name
            array = checked_feed(
                variable, value, layout.shapes[name] if layout else variable._shape
            )
            arrays[name] = layout.own_part(name, array) if layout else array
        run = Run(self.place, scope, arrays)
        run.require(block.ops, fetches)
        if layout:
            layout.prepare_run(any(operator.op.random for operator in block.ops))
        run.do(block.ops)
        results = [(each.name, run.values[each.name]) for each in fetches]
        return [layout.whole(name, array) if layout else array for name, array in results]


def _check_labels(feed: Mapping[str, Any]) -> None:
    sizes = {batch_size({name: value}) for name, value in feed.items() if name not in LABELS}
    for name in sorted(LABELS & feed.keys(), reverse=True):
        size = -1 if isinstance(feed[name], str | bytes) else batch_size({name: feed[name]})
        if size not in (sizes or {abs(size)}):
            raise ValueError(f"the feed {name!r} must be a list with one item for each sample")
        sizes = {size}
