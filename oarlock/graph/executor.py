"""The Executor, which takes a feed, runs a program and returns the fetched values."""

import contextlib
import time
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from oarlock import interrupts
from oarlock.graph import devices
from oarlock.graph.compiled import CompiledProgram
from oarlock.graph.devices import Place
from oarlock.graph.program import Program, Variable, default_main_program, name_of, note_static_call
from oarlock.graph.running import Feed, Run, batch_size, checked_feed, variable_in
from oarlock.graph.scope import Scope, global_scope
from oarlock.graph.tensor import Tensor

# Any feed may describe its samples under these keys. They are for the program's recorder, and need
# not be variables of the program.
LABELS = frozenset({"ins_id", "ins_content"})


@runtime_checkable
class Dataset(Protocol):
    """This is what the executor needs of fleet's datasets."""

    def _feeds(self, readers: int) -> Generator[dict[str, Any], None, None]:
        """Yield the feeds of one pass. Closing the generator ends any process that it started."""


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
        program = plain_program(program)
        if scope is None:
            scope = global_scope()
        if isinstance(fetch_list, Variable | str):
            fetch_list = [fetch_list]
        block = program.global_block()
        if not block.ops:
            note_static_call()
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

    def train_from_dataset(
        self,
        program: Program | CompiledProgram | None = None,
        dataset: Dataset | None = None,
        scope: Scope | None = None,
        thread: int = 0,
        debug: bool = False,
        fetch_list: Sequence[Variable | str] | None = None,
        fetch_info: Sequence[str] | None = None,
        print_period: int = 100,
    ) -> None:
        """Run a program on each batch of a dataset, one batch after another.

        After every `print_period` batches, the variables in `fetch_list` are printed with the
        labels in `fetch_info`. `thread` replaces the dataset's `thread_num`. With `debug`, a last
        line says how long the pass has waited for data.
        """
        if not isinstance(dataset, Dataset):
            kind = type(dataset).__name__
            raise TypeError(f"dataset must be a QueueDataset or an InMemoryDataset, not {kind}")
        block = plain_program(program).global_block()
        fetches = [variable_in(block, each, "fetch") for each in fetch_list or ()]
        labels = fetch_info or [each.name for each in fetches]
        if len(labels) != len(fetches):
            raise ValueError("fetch_info needs one label for each variable in fetch_list")
        if fetches and print_period < 1:
            raise ValueError(f"print_period must be at least 1, not {print_period}")

        began = time.perf_counter()
        running = 0.0
        samples = 0
        with contextlib.closing(dataset._feeds(max(thread, 0))) as feeds:
            for number, feed in enumerate(feeds, start=1):
                step_began = time.perf_counter()
                if fetches and number % print_period == 0:
                    _print_fetches(number, labels, self.run(program, feed, fetches, scope=scope))
                else:
                    self.run(program, feed, scope=scope)
                running += time.perf_counter() - step_began
                samples += batch_size(feed)
        if debug:
            total = time.perf_counter() - began
            print(f"{samples} samples in {total:.3f} s, {total - running:.3f} s waiting for data")

    def infer_from_dataset(
        self,
        program: Program | CompiledProgram | None = None,
        dataset: Dataset | None = None,
        scope: Scope | None = None,
        thread: int = 0,
        debug: bool = False,
        fetch_list: Sequence[Variable | str] | None = None,
        fetch_info: Sequence[str] | None = None,
        print_period: int = 100,
    ) -> None:
        """Work like `train_from_dataset`, on the program's clone for testing. Nothing trains."""
        original = plain_program(program)
        forward = original.clone(for_test=True)
        forward.recorder = original.recorder  # Dumps are how such a pass gives its predictions.
        self.train_from_dataset(
            forward, dataset, scope, thread, debug, fetch_list, fetch_info, print_period
        )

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


def plain_program(program: Program | CompiledProgram | None) -> Program:
    """Return the Program that an executor's argument stands for."""
    if isinstance(program, CompiledProgram):
        return program.program
    program = program or default_main_program()
    if not isinstance(program, Program):
        raise TypeError(f"expected a Program, not {type(program).__name__}")
    return program


def _print_fetches(batch: int, labels: Sequence[str], arrays: Sequence[Any]) -> None:
    """Print one line in Paddle's format."""
    parts = [f"time: [{time.strftime('%Y-%m-%d %H:%M:%S')}]", f"batch: [{batch}]"]
    for label, array in zip(labels, arrays, strict=True):
        numbers = " ".join(map(_format_number, array.reshape(-1)))
        parts.append(f"{label}[{array.size}]:[{numbers}]")
    print(", ".join(parts), flush=True)


def _format_number(number: Any) -> str:
    if isinstance(number, np.floating):
        return f"{number:g}"
    return str(number)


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
