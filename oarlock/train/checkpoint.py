"""Checkpoints, which hold all that a restarted job needs to go on as if it had never stopped."""

import contextlib
import hashlib
import os
import stat
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from oarlock import interrupts
from oarlock.env.parallel import ParallelEnv
from oarlock.errors import Error
from oarlock.graph import devices, randomness
from oarlock.graph.program import Program, Variable
from oarlock.graph.rules import UNKNOWN
from oarlock.graph.scope import global_scope, value_in
from oarlock.kernels import observation
from oarlock.kernels.fused import ids
from oarlock.kernels.world import init
from oarlock.rendezvous.api import Store
from oarlock.train import files, lockstep
from oarlock.train.lockstep import Meeting
from oarlock.train.sparse.table import Table

restored: list[files.Path] = []  # These were restored, or looked for. `oarlock.recover` needs that.


class Checkpoint:
    """Saves and restores the named parts of a job, in one file.

    A part is a layer, an optimizer, a loader, a program, or anything else that has `state_dict`
    and `set_state_dict`. Every rank makes each call, but only rank 0 touches the file. If a call
    fails, it raises the same error on every rank.
    """

    def __init__(self, path: files.Path, **parts: Any) -> None:
        self.path = path
        self._is_restoring = False  # This stays true if an interrupt stops `restore`.
        self._saves_alone = 0
        self._parts = {}
        for name, part in parts.items():
            if isinstance(part, Program):
                part = ProgramState(part)
            if not hasattr(part, "state_dict"):
                raise TypeError(f"{name} has no state_dict(); pass plain values to save() instead")
            self._parts[name] = part

    def save(self, **values: Any) -> None:
        """Save the parts, each rank's random generator, and the given values, such as the step.

        It also works after an interrupt and in a signal handler, wherever each rank was stopped.
        """
        if self._is_restoring and lockstep.is_interrupted():
            raise Error(f"{self.path} is left as it was, because restore() has not finished")
        together = partial(self._save_together, values)
        if any(isinstance(part, ProgramState) and part.layout for part in self._parts.values()):
            lockstep.meet(together, alone=None)  # No rank has the whole of a sharded program.
        else:
            lockstep.meet(together, alone=partial(self._save_alone, values))

    def restore(self) -> dict[str, Any]:
        """Restore the parts and the generators, and return the values that `save` was given.

        If there is no file yet, change nothing and return {}.
        """
        self._is_restoring = True
        calls_seen = observation.calls_seen
        try:
            values = self._restore()
        except Exception as error:
            self._is_restoring = interrupts.is_interrupt(error)
            raise
        self._is_restoring = False
        # `oarlock.recover` can make these calls again for a new rank, so they do not count.
        restored.append(self.path)
        observation.calls_seen = calls_seen
        init()._state.diversion.observe()
        return values

    def _save_together(self, values: dict[str, Any], meeting: Meeting) -> None:
        generators = meeting.gather(randomness.generator().bit_generator.state)
        # A bad id on any rank's GPU has reached every rank's weights, which must not be saved then.
        meeting.do(ids.finish_checks)
        parts = {name: meeting.do(part.state_dict) for name, part in self._parts.items()}
        # The file gets the writer's `parts`, but a loader's seed and a metric differ by rank.
        by_rank = {
            name: meeting.gather(part._rank_state())
            for name, part in self._parts.items()
            if hasattr(part, "_rank_state")
        }

        def write() -> None:
            if meeting.group.rank == 0:
                self._write(parts, values, generators, by_rank)

        meeting.do(write)

    def _save_alone(self, values: dict[str, Any], reason: Error) -> None:
        """Save without the other ranks. Rank 0 may be gone, so the first rank to come saves too."""
        rank = ParallelEnv().rank
        self._saves_alone += 1
        digest = hashlib.sha256(os.fsencode(self.path)).hexdigest()
        is_first = True
        with contextlib.suppress(Error):  # The store may have gone with another rank's host.
            is_first = Store().add(f"\0checkpoint {digest} {self._saves_alone}") == 1
        if rank != 0 and not is_first:
            return
        ids.finish_checks()
        parts = {name: part.state_dict() for name, part in self._parts.items()}
        self._write(parts, values, generators=[], by_rank={})
        print(
            f"oarlock: warning: rank {rank} has saved {self.path} alone, "
            f"without the random generators: {reason}",
            file=sys.stderr,
        )

    def _write(
        self,
        parts: dict[str, Any],
        values: dict[str, Any],
        generators: list[Any],
        by_rank: dict[str, list[Any]],
    ) -> None:
        contents: dict[str, Any] = {"parts": parts, "values": values, "generators": generators}
        if by_rank:
            contents["by_rank"] = by_rank
        files.save_safetensors(contents, self.path)

    def _restore(self) -> dict[str, Any]:
        group = init()

        def read() -> dict[str, Any] | None:
            if group.rank == 0 and _may_hold_a_checkpoint(self.path):
                return self._read()
            return None

        saved = group.broadcast_object(lockstep.on_all_ranks(group, read))
        if saved is None:
            return {}

        def set_parts() -> None:
            for name, part in self._parts.items():
                state = saved["parts"][name]
                by_rank = saved.get("by_rank", {}).get(name, ())
                if group.rank < len(by_rank):
                    state = state | by_rank[group.rank]
                part.set_state_dict(state)

        lockstep.on_all_ranks(group, set_parts)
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


def _may_hold_a_checkpoint(path: files.Path) -> bool:
    """Say whether there is a file to load. One that is out of reach raises an error instead.

    A job that took such a file for missing would start from nothing, and later save over it.
    """
    try:
        return not stat.S_ISCHR(os.stat(path).st_mode)  # A job may save to /dev/null.
    except FileNotFoundError:
        # A link into a folder that is missing suggests a disk that is not mounted.
        if os.path.islink(path) and not os.path.isdir(os.path.dirname(os.path.realpath(path))):
            raise
        return False


class ProgramState:
    """Gives `state_dict` and `set_state_dict` to a program's persistable values in the scope.

    The state holds whole values, even if the program is sharded.
    """

    def __init__(self, program: Program) -> None:
        self.layout = program.layout
        self._variables = [each for each in program.list_vars() if each.persistable]

    def state_dict(self) -> dict[str, Any]:
        values = {each.name: value_in(global_scope(), each.name) for each in self._variables}
        tables = {}
        arrays = {}
        for variable in self._variables:
            name = variable.name
            if variable.table:
                tables[name] = values[name].state_dict()
            elif self.layout:
                arrays[name] = self.layout.whole(name, values[name])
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
        if self.layout:
            shape = self.layout.shapes[variable.name]
        if _shape_of(saved) != shape:
            raise ValueError(
                f"the state is another program's: it lacks {variable.name} {list(shape)}"
            )
        if variable.table:
            return Table.from_state_dict(variable.table, saved)
        if self.layout:
            saved = self.layout.own_part(variable.name, saved)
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
    gather = ProgramState(program).state_dict
    layout = program.layout
    if not layout:
        files.save_safetensors(gather(), model_path)
        return

    def write(state: dict[str, Any]) -> None:
        if layout.rank == layout.mesh.process_ids[0]:
            files.save_safetensors(state, model_path)

    def save_together(meeting: Meeting) -> None:
        meeting.gather(None)  # This finds out whether the ranks are in step.
        meeting.do(partial(write, meeting.do(gather)))

    if len(layout.mesh.process_ids) == ParallelEnv().world_size:
        lockstep.meet(save_together, alone=None)
    else:  # Forming the groups anew would need the ranks that are outside the mesh.
        lockstep.on_all_ranks(layout.group, partial(write, gather()))


def load_program(program: Program, model_path: files.Path, executor: object = None) -> None:
    """Load a program's parameters and optimizer state into the scope. `executor` has no effect."""
    ProgramState(program).set_state_dict(files.load(model_path, return_numpy=True))
