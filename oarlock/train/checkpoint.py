"""All that a job needs to go on after a restart as if it had never stopped."""

import os
from collections.abc import Mapping
from typing import Any

from oarlock.errors import Error
from oarlock.graph import devices, randomness
from oarlock.graph.program import Program
from oarlock.graph.scope import global_scope
from oarlock.kernels.fused import ids
from oarlock.kernels.world import init
from oarlock.train import files
from oarlock.train.sparse.table import Table


class Checkpoint:
    """One file for some parts: layers, optimizers, samplers, programs, or whatever else has
    `state_dict` and `set_state_dict`. Every rank makes each call; only rank 0 touches the file.
    """

    def __init__(self, path: files.Path, **parts: Any) -> None:
        self.path = path
        self._parts = {
            n: _ProgramState(p) if isinstance(p, Program) else p for n, p in parts.items()
        }
        for name, part in self._parts.items():
            if not hasattr(part, "state_dict"):
                raise TypeError(f"{name} has no state_dict(); pass plain values to save() instead")

    def save(self, **values: Any) -> None:
        """With each rank's random generator, and values of your own, such as the step."""
        group = init()
        ids.finish_checks()  # A bad id on any rank's GPU has reached every rank's weights.
        generators = group.all_gather_object(randomness.generator().bit_generator.state)
        parts = {name: part.state_dict() for name, part in self._parts.items()}
        if group.rank == 0:
            files.save({"parts": parts, "values": values, "generators": generators}, self.path)
        group.barrier()

    def restore(self) -> dict[str, Any]:
        """Returns those values. If there is no file yet, it changes nothing and returns {}."""
        group, saved = init(), None
        if group.rank == 0 and os.path.lexists(self.path):
            saved = files.load(self.path, return_numpy=True)
            if not isinstance(saved, dict) or not {"parts", "generators"} <= saved.keys():
                raise Error(f"{self.path} was not written by Checkpoint; open it with load()")
            if missing := self._parts.keys() - saved["parts"].keys():
                raise Error(
                    f"{self.path} has no {', '.join(sorted(missing))}; is it another job's?"
                )
        saved = group.broadcast_object(saved)
        if saved is None:
            return {}
        for name, part in self._parts.items():
            part.set_state_dict(saved["parts"][name])
        if group.rank < len(saved["generators"]):
            randomness.generator().bit_generator.state = saved["generators"][group.rank]
        return dict(saved["values"])


class _ProgramState:
    """A program's parameters and optimizer state in the scope; whole, even if it is sharded."""

    def __init__(self, program: Program) -> None:
        self._layout = program.layout
        self._variables = [each for each in program.list_vars() if each.persistable]

    def state_dict(self) -> dict[str, Any]:
        scope, layout = global_scope(), self._layout
        if missing := [each.name for each in self._variables if each.name not in scope]:
            raise Error(f"{missing[0]!r} has no value in this scope; run the startup program first")
        arrays = {each.name: scope[each.name] for each in self._variables}
        tables = {v.name: arrays.pop(v.name).state_dict() for v in self._variables if v.table}
        return tables | {name: layout.whole(name, a) if layout else a for name, a in arrays.items()}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        layout, arrays = self._layout, {}
        for each in self._variables:
            shape = layout.shapes[each.name] if layout else each._shape
            saved = state.get(each.name)
            given = (
                (-1, saved["width"]) if isinstance(saved, dict) else getattr(saved, "shape", None)
            )
            if given != shape:
                raise ValueError(
                    f"the state is another program's: it lacks {each.name} {list(shape)}"
                )
            if each.table:
                arrays[each.name] = Table.from_state_dict(each.table, state[each.name])
                continue
            array = layout.own_part(each.name, state[each.name]) if layout else state[each.name]
            arrays[each.name] = devices.current().copy(array, each.dtype)
        global_scope().update(arrays)


def save_program(program: Program, model_path: files.Path) -> None:
    """Its parameters and optimizer state, from the scope. Every rank of a sharded one calls it."""
    state, layout = _ProgramState(program).state_dict(), program.layout
    if not layout or layout.rank == layout.mesh.process_ids[0]:
        files.save(state, model_path)
    if layout:
        layout.group.barrier()


def load_program(program: Program, model_path: files.Path, executor: object = None) -> None:
    _ProgramState(program).set_state_dict(files.load(model_path, return_numpy=True))
