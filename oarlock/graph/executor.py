"""The Executor, which takes a feed, runs a program and returns the fetched values."""

from collections.abc import Mapping, Sequence
from typing import Any

from oarlock import interrupts
from oarlock.graph import devices
from oarlock.graph.compiled import CompiledProgram
from oarlock.graph.devices import Place
from oarlock.graph.program import Program, Variable, default_main_program, name_of
from oarlock.graph.running import Feed, Run, batch_size, checked_feed, variable_in
from oarlock.graph.scope import Scope, global_scope
from oarlock.graph.tensor import Tensor

# Any feed may describe its samples under these keys. They are for the program's recorder, and need
# not be variables of the program.
LABELS = frozenset({"ins_id", "ins_content"})


class Executor:
    """Runs programs on one place, which is by default the current device."""

    def __init__(self, place: Place | str | None = None) -> None:
        self.place = devices.place_or_current(place)

    def run(
        self,
        program: Program | CompiledProgram | None = None,
        feed: Feed | Sequence[Feed] | None = None,
        fetch_list: Sequence[Variable | str] | Variable | str | None = None,
        *,
        scope: Scope | None = None,
        return_numpy: bool = True,
        use_program_cache: bool = False,
    ) -> list[Any]:
        """Run every op of a program, and return a copy of each fetched variable's last value.

        The defaults are the default main program and the global scope. `use_program_cache` has no
        effect.
        """
        compiled = None
        if isinstance(program, CompiledProgram):
            compiled = program
            program = compiled.program
        program = program or default_main_program()
        if not isinstance(program, Program):
            raise TypeError(f"expected a Program, not {type(program).__name__}")
        if scope is None:
            scope = global_scope()
        if isinstance(fetch_list, Variable | str):
            fetch_list = [fetch_list]
        block = program.global_block()
        fetches = [variable_in(block, each, "fetch") for each in fetch_list or ()]

        if scope._before_run:
            scope._before_run()
        recorder = program.recorder
        recorded = []
        if recorder:
            recorded = recorder.wanted(program)
        labelled_feed = {}
        if isinstance(feed, Mapping):
            labelled_feed = {name_of(key): value for key, value in feed.items()}
            _check_labels(labelled_feed)
            feed = {key: feed[key] for key in feed if key not in LABELS or key in block.vars}

        if compiled and compiled.places:
            arrays = compiled._run(feed or {}, fetches + recorded, scope)
        else:
            arrays = self._run(program, feed or {}, fetches + recorded, scope)

        if recorder:
            pairs = zip(recorded, arrays[len(fetches) :], strict=True)
            values = {variable.name: devices.to_host(array) for variable, array in pairs}
            recorder.record(program, values, labelled_feed)
        return [_copy_for_user(array, return_numpy) for array in arrays[: len(fetches)]]

    def close(self) -> None:
        """Do nothing, because an executor holds no resources. Paddle's scripts call this."""

    def _run(self, program: Program, feed: Any, fetches: list[Variable], scope: Scope) -> list[Any]:
        """Run a serial program, or one rank's part of a sharded one, and return whole arrays."""
        if not isinstance(feed, Mapping):
            raise TypeError(f"feed must map names to arrays, not be a {type(feed).__name__}")
        operators = program.global_block().ops
        layout = program.layout
        run = Run(self.place, scope, _own_feed(program, feed))
        run.load_inputs(operators, fetches)
        if not layout:
            run.execute(operators)
            return [run.values[each.name] for each in fetches]
        layout.prepare_run(any(operator.op.random for operator in operators))
        # An interrupt then comes only while this rank waits for another. Otherwise it could stop
        # one rank after the last collective, and the others would update their parts alone.
        with interrupts.deferred:
            run.execute(operators)
        return [layout.whole(each.name, run.values[each.name]) for each in fetches]


def _own_feed(program: Program, feed: Feed) -> dict[str, Any]:
    """Check a feed, and return its arrays by name: for a sharded program, this rank's parts."""
    layout = program.layout
    arrays = {}
    for key, value in feed.items():
        variable = variable_in(program.global_block(), key, "feed")
        name = variable.name
        if layout:
            whole = checked_feed(variable, value, layout.shapes[name])
            arrays[name] = layout.own_part(name, whole)
        else:
            arrays[name] = checked_feed(variable, value, variable._shape)
    return arrays


def _copy_for_user(array: Any, as_numpy: bool) -> Any:
    if as_numpy:
        return Tensor(array).numpy()
    return Tensor(devices.place_of(array).copy(array, array.dtype))


def _check_labels(feed: Feed) -> None:
    """Check that the feed's labels are as long as each other, and as one of its other values."""
    labels = sorted(LABELS & feed.keys(), reverse=True)
    if not labels:
        return
    sizes = {batch_size({name: value}) for name, value in feed.items() if name not in LABELS}
    for name in labels:
        size = batch_size({name: feed[name]})
        if isinstance(feed[name], str | bytes) or (sizes and size not in sizes):
            raise ValueError(f"the feed {name!r} must be a list with one item for each sample")
        sizes = {size}
