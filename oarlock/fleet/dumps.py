"""Writes what `trainer_desc_configs` asks for, in Paddle's format:

id <tab> content <tab> name:count,value,value ...     for each sample
(step,name),value,value ...                           for each parameter
"""

import os
import sys
from collections.abc import Iterator
from typing import Any

from oarlock.env.parallel import ParallelEnv
from oarlock.fleet.passes import is_of_samples
from oarlock.graph.executor import LABELS
from oarlock.graph.program import Program, Variable
from oarlock.graph.tensor import as_array
from oarlock.text import printable, suggestion

_begun: set[str] = set()  # the files that this process has written to


class Dumper:
    """It reads `program._fleet_opt` at each run, as scripts change that after `minimize`."""

    def __init__(self, trainer: int, batch: Variable | None) -> None:
        self._batch = batch
        self._trainer = trainer
        self._steps = self._samples = 0
        self._reported: set[str] = set()

    def wanted(self, program: Program) -> list[Variable]:
        options, known, found = program._fleet_opt or {}, program.global_block().vars, []
        if names := [*options.get("dump_fields", ()), *options.get("dump_param", ())]:
            self._open(options).close()  # a bad path fails before the step, not after
        for name in dict.fromkeys(names):
            if name not in known:
                self._report(name, f"the program has no such variable{suggestion(name, known)}")
            elif known[name].table:
                self._report(name, "it is a sparse table; dump what a lookup gives")
            else:
                found.append(known[name])
        return [*found, self._batch] if found and self._batch is not None else found

    def record(self, program: Program, values: dict[str, Any], feed: dict[str, Any]) -> None:
        options, known = program._fleet_opt or {}, program.global_block().vars
        batch = feed.get("ins_id", values.get(getattr(self._batch, "name", ""), ()))
        samples = len(as_array(batch))
        if values:
            fields = {name: values[name] for name in options["dump_fields"] if name in values}
            for name in [name for name in fields if not is_of_samples(known[name])]:
                del fields[name]
                self._report(name, "it belongs to no sample; list it in dump_param")
            with self._open(options) as file:
                file.writelines(self._sample_lines(fields, feed, samples))
                for name in filter(values.__contains__, options["dump_param"]):
                    file.write(f"({self._steps},{_escaped(name)}){_listed(values[name])}\n")
        self._steps, self._samples = self._steps + 1, self._samples + samples

    def _sample_lines(
        self, fields: dict[str, Any], feed: dict[str, Any], samples: int
    ) -> Iterator[str]:
        for name, array in list(fields.items()):
            if array.shape[:1] != (samples,):
                del fields[name]
                self._report(name, f"its shape, {list(array.shape)}, has no row for each sample")
        labels = {name: as_array(feed[name]) for name in LABELS & feed.keys()}
        ids = labels.get("ins_id", range(self._samples, self._samples + samples))
        contents = labels.get("ins_content", [""] * samples)
        for sample, (id, content) in enumerate(zip(ids, contents, strict=False) if fields else ()):
            rows = ((_escaped(name), array[sample]) for name, array in fields.items())
            columns = (f"{name}:{row.size}{_listed(row)}" for name, row in rows)
            yield "\t".join([_escaped(id), _escaped(content), *columns]) + "\n"

    def _open(self, options: dict[str, Any]) -> Any:
        if not (folder := options.get("dump_fields_path")):
            raise ValueError("dump_fields and dump_param need a dump_fields_path")
        path = os.path.abspath(os.path.join(folder, f"part-{self._trainer:03d}-00000"))
        os.makedirs(folder, exist_ok=True)
        goes_on = path in _begun or options.get("dump_fields_mode") == "a" or ParallelEnv().attempt
        _begun.add(path)
        return open(path, "a" if goes_on else "w", encoding="utf-8")

    def _report(self, name: str, reason: str) -> None:
        if name not in self._reported:
            self._reported.add(name)
            print(f"oarlock: warning: {name!r} is not dumped: {reason}", file=sys.stderr)


def _listed(array: Any) -> str:
    """Each with the fewest digits that read back as the same number."""
    numbers = array.reshape(-1).astype("uint8" if array.dtype == bool else array.dtype)
    return "".join(f",{text}" for text in numbers.astype(str).tolist())


def _escaped(label: Any) -> str:
    label = label.item() if getattr(label, "size", 0) == 1 else label
    text = label.decode(errors="surrogateescape") if isinstance(label, bytes) else str(label)
    return printable(text.replace("\\", "\\\\"))
