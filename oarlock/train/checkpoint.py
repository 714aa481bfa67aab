"""Checkpoints, which hold all that a restarted job needs to go on as if it had never stopped."""

import os
from collections.abc import Mapping
from typing import Any

from oarlock.errors import Error
from oarlock.graph import devices, randomness
from oarlock.graph.program import Program, Variable
from oarlock.graph.rules import UNKNOWN
from oarlock.graph.scope import global_scope, value_in
from oarlock.kernels.fused import ids
from oarlock.kernels.world import init
from oarlock.train import files
from oarlock.train.sparse.table import Table


class Checkpoint:
    """Saves and restores the named parts of a job, in one file.

    A part is a layer, an optimizer, a sampler, a program, or anything else that has `state_dict`
    and `set_state_dict`. Every rank makes each call, but only rank 0 touches the file.
    """

    def __init__(self, path: files.Path, **parts: Any) -> None:
        self.path = path
        self._parts = {}
        for name, part in parts.items():
            if isinstance(part, Program):
                part = _ProgramState(part)
            if not hasattr(part, "state_dict"):
                raise TypeError(f"{name} has no state_dict(); pass plain values to save() instead")
            self._parts[name] = part

    def save(self, **values: Any) -> None:
        """Save the parts, each rank's random generator, and the given values, such as the step."""
        group = init()
        # A bad id on any rank's GPU has reached every rank's weights, which must not be saved then.
        ids.finish_checks()
        generators = group.all_gather_object(randomness.generator().bit_generator.state)
        parts = {name: part.state_dict() for name, part in self._parts.items()}
        if group.rank == 0:
            files.save({"parts": parts, "values": values, "generators": generators}, self.path)
        group.barrier()

    def restore(self) -> dict[str, Any]:
        """Restore the parts and the generators, and return the values that `save` was given.

        If there is no file yet, change nothing and return {}.
        """
        group = init()
        saved = None
        if group.rank == 0 and os.path.lexists(self.path):
            saved = self._read()
        saved = group.broadcast_object(saved)
        if saved is None:
            return {}
        for name, part in self._parts.items():
            part.set_state_dict(saved["parts"][name])
        if group.rank < len(saved["generators"]):  # The job may have more ranks than it had.
            randomness.generator().bit_generator.state = saved["generators"][group.rank]
        return dict(saved["values"])

    def _read(self) -> dict[str, Any]:
        """Load the file, and check that it is a checkpoint with all the parts."""
        saved = files.load(self.path, return_numpy=True)
        if not isinstance(saved, dict) or not {"parts", "generators"} <= saved.keys():
            raise Error(f"{self.path} was not written by Checkpoint; open it with load()")
        missing = self._parts.keys() - saved["parts"].keys()
        if missing:
            raise Error(f"{self.path} has no {', '.join(sorted(missing))}; is it another job's?")
        return saved


class _ProgramState:
    """Gives `state_dict` and `set_state_dict` to a program's persistable values in the scope.

    The state holds whole values, even if the program is sharded.
    """

    def __init__(self, program: Program) -> None:
        self._layout = program.layout
        self._variables = [each for each in program.list_vars() if each.persistable]

    def state_dict(self) -> dict[str, Any]:
        values = {each.name: value_in(global_scope(), each.name) for each in self._variables}
        tables = {}
        arrays = {}
        for variable in self._variables:
            name = variable.name
            if variable.table:
                tables[name] = values[name].state_dict()
            elif self._layout:
                arrays[name] = self._layout.whole(name, values[name])
            else:
                arrays[name] = values[name]
        return tables | arrays

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        """Put the values into the scope. A state that does not fit changes nothing."""
        values = {each.name: self._restored(each, state.get(each.name)) for each in self._variables}
        global_scope().update(values)

    def _restored(self, variable: Variable, saved: Any) -> Any:
        """Check a variable's saved value, and return it in the form that the scope holds."""
        shape = variable._shape
        if self._layout:
            shape = self._layout.shapes[variable.name]
        if _shape_of(saved) != shape:
            raise ValueError(
                f"the state is another program's: it lacks {variable.name} {list(shape)}"
            )
        if variable.table:
            return Table.from_state_dict(variable.table, saved)
        if self._layout:
            saved = self._layout.own_part(variable.name, saved)
        return devices.current().copy(saved, variable.dtype)


def _shape_of(saved: Any) -> Any:
    """Return the shape of a saved array or sparse table, and None for anything else."""
    if isinstance(saved, dict):
        return (UNKNOWN, saved["width"])
    return getattr(saved, "shape", None)


def save_program(program: Program, model_path: files.Path) -> None:
    """Save a program's parameters and optimizer state from the scope.

    If the program is sharded, every rank must call this, and the mesh's first rank writes the file.
    """
    state = _ProgramState(program).state_dict()
    layout = program.layout
    if not layout or layout.rank == layout.mesh.process_ids[0]:
        files.save(state, model_path)
    if layout:
        layout.group.barrier()


def load_program(program: Program, model_path: files.Path, executor: object = None) -> None:
    """Load a program's parameters and optimizer state into the scope. `executor` has no effect."""
    _ProgramState(program).set_state_dict(files.load(model_path, return_numpy=True))
