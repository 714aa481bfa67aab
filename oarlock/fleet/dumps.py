"""Writes the variables that `trainer_desc_configs` asks for, in Paddle's format.

Each run of a program adds these lines to the trainer's file:

    id <tab> content <tab> name:count,value,value ...     for each sample
    (step,name),value,value ...                           for each parameter
"""

import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from oarlock.env.parallel import ParallelEnv
from oarlock.fleet.passes import belongs_to_samples
from oarlock.graph.executor import LABELS
from oarlock.graph.program import Program, Variable
from oarlock.graph.tensor import as_array
from oarlock.text import printable, suggestion

_opened_paths: set[str] = set()  # This process has written to these files already.


class Dumper:
    """Records a program's runs. The executor calls `wanted` before each, and `record` after it.

    The options are read from `program._fleet_opt` at every run, because scripts change them after
    `minimize`. `batch` is a variable whose length is the number of samples.
    """

    def __init__(self, trainer: int, batch: Variable | None) -> None:
        self._trainer = trainer
        self._batch = batch
        self._steps = 0
        self._samples = 0
        self._warned_about: set[str] = set()

    def wanted(self, program: Program) -> list[Variable]:
        """Return the variables whose values the run must keep for `record`."""
        options = program._fleet_opt or {}
        names = [*options.get("dump_fields", ()), *options.get("dump_param", ())]
        if not names:
            return []
        self._open(options).close()  # A bad path should fail before the step, and not after it.
        known = program.global_block().vars
        found = []
        for name in dict.fromkeys(names):
            if name not in known:
                self._warn(name, f"the program has no such variable{suggestion(name, known)}")
            elif known[name].table:
                self._warn(name, "it is a sparse table; dump what a lookup gives")
            else:
                found.append(known[name])
        if found and self._batch is not None:
            found.append(self._batch)
        return found

    def record(self, program: Program, values: dict[str, Any], feed: dict[str, Any]) -> None:
        """Write the lines for one run, given the values of the wanted variables by name."""
        options = program._fleet_opt or {}
        samples = self._count_samples(values, feed)
        if values:
            fields = self._choose_fields(program, options["dump_fields"], values, samples)
            with self._open(options) as file:
                if fields:
                    file.writelines(self._sample_lines(fields, feed, samples))
                for name in options["dump_param"]:
                    if name in values:
                        file.write(f"({self._steps},{_escape(name)}){_format(values[name])}\n")
        self._steps += 1
        self._samples += samples

    def _count_samples(self, values: dict[str, Any], feed: dict[str, Any]) -> int:
        if "ins_id" in feed:
            return len(as_array(feed["ins_id"]))
        if self._batch is not None and self._batch.name in values:
            return len(as_array(values[self._batch.name]))
        return 0

    def _choose_fields(
        self, program: Program, names: list[str], values: dict[str, Any], samples: int
    ) -> dict[str, Any]:
        """Return the values of the fields that have a row for each sample, and warn of the rest."""
        known = program.global_block().vars
        candidates = []
        for name in names:
            if name not in values:
                continue
            if belongs_to_samples(known[name]):
                candidates.append(name)
            else:
                self._warn(name, "it belongs to no sample; list it in dump_param")
        fields = {}
        for name in candidates:
            shape = values[name].shape
            if shape[:1] == (samples,):
                fields[name] = values[name]
            else:
                self._warn(name, f"its shape, {list(shape)}, has no row for each sample")
        return fields

    def _sample_lines(
        self, fields: dict[str, Any], feed: dict[str, Any], samples: int
    ) -> Iterator[str]:
        labels = {name: as_array(feed[name]) for name in LABELS & feed.keys()}
        ids = labels.get("ins_id", range(self._samples, self._samples + samples))
        contents = labels.get("ins_content", [""] * samples)
        for sample, (id, content) in enumerate(zip(ids, contents, strict=False)):
            columns = [_escape(id), _escape(content)]
            for name, array in fields.items():
                row = array[sample]
                columns.append(f"{_escape(name)}:{row.size}{_format(row)}")
            yield "\t".join(columns) + "\n"

    def _open(self, options: dict[str, Any]) -> TextIO:
        """Open the trainer's file. A new job replaces it, unless told to append."""
        folder = options.get("dump_fields_path")
        if not folder:
            raise ValueError("dump_fields and dump_param need a dump_fields_path")
        path = os.path.abspath(os.path.join(folder, f"part-{self._trainer:03d}-00000"))
        os.makedirs(folder, exist_ok=True)
        appends = (
            path in _opened_paths
            or options.get("dump_fields_mode") == "a"
            or ParallelEnv().attempt > 0
        )
        _opened_paths.add(path)
        if appends:
            return open(path, "a", encoding="utf-8")
        return open(path, "w", encoding="utf-8")

    def _warn(self, name: str, reason: str) -> None:
        """Say why a variable is left out, but only the first time."""
        if name not in self._warned_about:
            self._warned_about.add(name)
            print(f"oarlock: warning: {name!r} is not dumped: {reason}", file=sys.stderr)


def _format(array: Any) -> str:
    """Return ",1.0,2.5" for [1, 2.5]. Each value gets the fewest digits that read back exactly."""
    numbers = array.reshape(-1)
    if numbers.dtype == bool:
        numbers = numbers.astype("uint8")
    return "".join(f",{text}" for text in numbers.astype(str).tolist())


def _escape(label: Any) -> str:
    """Return a label as text in which no character can break a line or a column."""
    if getattr(label, "size", 0) == 1:
        label = label.item()
    if isinstance(label, bytes):
        label = label.decode(errors="surrogateescape")
    return printable(str(label).replace("\\", "\\\\"))
