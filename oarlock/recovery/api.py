"""`oarlock.recover`, which calls a function again when a rank has been replaced.

    meet ──▶ the function ──▶ wait for the other ranks to finish ──▶ return
     ▲            │ a rank is lost
     │            ▼
     └─ roll back ◀── wait for the next attempt ◀── drop and destroy all groups

The launcher decides which ranks are kept (`survivor.py`). `journal.py` keeps the state as of the
last step, and `sharing.py` copies it.
"""

import contextlib
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import TimeoutError as TaskTimeout
from typing import Any, TypeVar

from oarlock.env.parallel import ParallelEnv
from oarlock.errors import CollectiveTimeout, Error
from oarlock.kernels import generations, observation, world
from oarlock.kernels.cancellation import GroupDropped
from oarlock.kernels.group import Group
from oarlock.kernels.peers.monitor import Timeout
from oarlock.linux.processes import seconds_since_boot, start_of
from oarlock.recovery import arrays, frameworks, generators, sharing, waits
from oarlock.recovery.journal import Journal, State, check_step
from oarlock.recovery.prelude import Prelude
from oarlock.recovery.sharing import Arrival, History
from oarlock.recovery.survivor import Survivor, is_effect

T = TypeVar("T")

_OBSERVED_STEPS = 100  # In so many steps, each collective looks for parts that have changed.
_COMPARED_AT = frozenset(16**power for power in range(12))  # These count commits.
_TIME_TO_COMPARE = 1.0  # A rank waits so many seconds for the others' digests, and then goes on.
# A new rank has this many seconds to reach `recover`, and five times what this rank has needed.
_TIME_TO_ARRIVE = 60.0
_TIME_TO_HEAR = 1.0  # After a doubtful error, a rank waits so many seconds for news of a loss.
_HOW = "left its groups to recover"

_calls = 0
_is_running = False


def recover(function: Callable[[State], T], /, *, step: int, **state: Any) -> T:
    """Return `function(state)`, and call it again whenever a lost rank has been replaced.

    The keywords become the attributes of `state`: objects with a `state_dict`, arrays, or anything
    picklable. The function makes its groups and wrappers, and adds to `state.step` after each
    update. After a loss, all ranks go on from the last step that a survivor has finished.

    Each loss counts against `--max-restarts`. Outside a job, this only calls the function.
    """
    global _calls, _is_running
    if not callable(function):
        raise TypeError(f"recover needs a function that takes the state, not {function!r}")
    if _is_running:
        raise Error("oarlock.recover is running already; put all of the state into one call")
    held = State(check_step(step), state)
    survivor = None
    if ParallelEnv().server_index is None:
        survivor = Survivor.offer(lambda reason: frameworks.drop(_HOW))
    if survivor is None:
        return function(held)
    _calls += 1
    _is_running = True
    try:
        return _Recovery(survivor, held).run(function)
    finally:
        _is_running = False
        held._on_step = None
        observation.observer = None
        survivor.close()


class _Recovery:
    def __init__(self, survivor: Survivor, state: State) -> None:
        frameworks.track()
        frameworks.track_paddle()
        self._survivor = survivor
        self._state = state
        self._time_to_start = seconds_since_boot() - (start_of(os.getpid()) or 0)
        self._prelude = Prelude()
        self._streams = generators.Streams(vars(state), state.step)
        self._history = History()
        self._journal = Journal(state, self._is_own_generator)
        self._journal.survey()
        if _calls > 1:
            self._refuse("a new rank would begin in the script's earlier call of oarlock.recover")
        self._refuse(self._prelude.refusal)
        self._journal.commit(state.step)  # This finds values that cannot be copied.
        self._journal.step = None  # Only the other ranks know whether this state is the latest.
        self._group: Group  # This is for the calls below, and the script never sees it.
        self._comparison: Any = None  # This is a Task that gathers the ranks' digests.
        self._commits = 0  # These are since the function was last called.
        self._changed_early: set[str] = set()
        self._has_survived = False
        self._has_warned = False

    def run(self, function: Callable[[State], T]) -> T:
        while True:
            try:
                self._meet()
                result = function(self._state)
                self._await_others()
                frameworks.release_destroyed()
                return result
            except Exception as error:
                if not self._is_loss(error) or not self._outlive_attempt(error):
                    raise
                traceback.clear_frames(error.__traceback__)  # They hold wrappers and activations.

    # These methods run between two calls of the function.

    def _is_loss(self, error: Exception) -> bool:
        if self._survivor.is_told or is_effect(error):
            return True
        # A framework has many ways to say that it cannot reach a peer, and the agent may be slower.
        if re.search(r"(?i)gloo|nccl|store|socket", f"{type(error).__name__} {error}"):
            waits.dropped.wait(_TIME_TO_HEAR)
        return self._survivor.is_told

    def _outlive_attempt(self, error: Exception) -> bool:
        """Leave all groups, and return True once this process is a rank of the next attempt."""
        self._state._on_step = None
        observation.observer = None
        journal = self._journal
        self._refuse(frameworks.obstacle())
        frameworks.drop(_HOW)
        frameworks.destroy()
        self._read_comparison()
        self._refuse(self._history.refusal())
        for name, value in journal.named.items():
            if journal.part(name, value).is_sharded():
                self._refuse(f"state.{name} is sharded")
        step = journal.step
        if step is not None and (spoilt := journal.find_spoilt()):
            step = None
            self._warn(
                f"state.{spoilt[0]} had changed when a collective call failed, so this rank's copy "
                "is of no use; add to state.step right after each update"
            )
        vars(self).pop("_group", None)
        if not self._survivor.wait(error, step, journal.refusal):
            return False
        self._has_survived = True
        if journal.uses_gpu:
            arrays.await_gpu()
        journal.roll_back()
        return True

    def _meet(self) -> None:
        """Meet the ranks of this attempt, and leave all with the same state."""
        journal = self._journal
        self._connect()
        digests = {}
        if not journal.refusal and (journal.step is not None or not self._has_survived):
            digests = journal.digests()
        mine = Arrival(journal.step, digests, self._streams.own_origins, journal.uses_gpu)
        arrivals: list[Arrival] = self._group.all_gather_object(mine)
        step = sharing.choose_step(arrivals)
        is_resuming = step is not None
        if step is None:
            step = self._state.step
            self._begin_history(arrivals)
        else:
            self._share(arrivals, step)

        history = self._history
        for rank, arrival in enumerate(arrivals):
            history.origins.setdefault(rank, arrival.origins)
        origins = {
            name: origin
            for name, origin in history.origins[self._group.rank].items()
            if name in history.own_generators or name not in vars(self._state)
        }
        self._streams.follow(origins, step)
        self._state._step = step
        journal.survey()
        journal.commit(step)
        self._commits = 0
        self._changed_early.clear()
        if history.commits < _OBSERVED_STEPS:
            self._observe_calls()
        else:
            journal.stop_observing()
        self._state._on_step = self._on_step
        self._warn_of_refusal()
        if is_resuming:
            self._survivor.resumed(step)

    def _connect(self) -> None:
        frameworks.allow()
        self._raise_if_told()
        registry = generations.job_registry()
        timeout = Timeout()
        with self._limited_wait(timeout):
            if self._has_survived:
                self._prelude.repeat()
            name = f"recover {ParallelEnv().attempt} {_calls}"
            self._group = world.connect(registry, "cpu", name, timeout)
        registry.add(self._group)
        frameworks.renew_keys()

    @contextlib.contextmanager
    def _limited_wait(self, timeout: Timeout) -> Iterator[None]:
        """Bound a survivor's wait for new ranks, which may be waiting for it somewhere else."""
        if not self._has_survived:
            yield
            return
        # The script's own timeout is meant for steps, and may be too short for a rank to start.
        scripts = generations.job_registry().timeout
        usual = scripts.seconds, timeout.seconds
        scripts.seconds = timeout.seconds = _TIME_TO_ARRIVE + 5 * self._time_to_start
        try:
            yield
        except CollectiveTimeout:
            self._refuse("a new rank has not reached oarlock.recover; does it wait for the others?")
            raise
        finally:
            scripts.seconds, timeout.seconds = usual

    def _begin_history(self, arrivals: list[Arrival]) -> None:
        if self._has_survived:
            self._refuse("no survivor has the state")
            raise GroupDropped(self._journal.refusal)
        everyones = [each.digests for each in arrivals]
        unequal = sharing.find_unequal(everyones, 0) | sharing.find_unequal(everyones, 1)
        values = vars(self._state)
        own = {name for name in unequal if generators.is_generator(values.get(name))}
        self._history = History(own_generators=own, began_unequal=unequal - own)

    def _share(self, arrivals: list[Arrival], step: int) -> None:
        journal = self._journal
        holders = [rank for rank, each in enumerate(arrivals) if each.step == step]
        lacking = [rank for rank, each in enumerate(arrivals) if each.step != step]
        self._history, journal.copied = self._group.broadcast_object(
            (self._history, journal.copied), holders[0]
        )
        self._history.compare([arrivals[rank].digests for rank in holders])
        if not lacking:
            return
        if refusal := self._history.refusal():
            self._refuse(refusal)
            raise GroupDropped(refusal)
        members = [holders[0], *lacking]
        if self._group.rank == holders[0]:
            sharing.give(self._group.subgroup(members), journal, self._history.drifted)
        elif self._group.rank in lacking:
            sharing.take(self._group.subgroup(members), journal)

    def _await_others(self) -> None:
        """Stay until all ranks have finished. One that is lost before then needs the state."""
        self._state._on_step = None
        self._journal.stop_observing()
        self._raise_if_told()
        # A rank that has taken more steps may first have digests to compare.
        while any(self._group.all_gather_object(None)):
            pass

    # These methods run inside the function.

    def _on_step(self, step: int) -> None:
        journal = self._journal
        self._streams.advance(step)
        if journal.refusal or not journal.is_accumulating():
            self._commit(step)
        self._raise_if_told()

    def _commit(self, step: int) -> None:
        journal = self._journal
        if journal.uses_gpu:
            self._check_gpu()
        self._commits += 1
        self._history.commits += 1
        if self._commits == 1:
            # Before its first step the function may broadcast or load weights, and move them.
            journal.survey()
        else:
            journal.copied |= self._changed_early
        self._changed_early.clear()
        journal.commit(step)
        if self._history.commits == _OBSERVED_STEPS:
            journal.stop_observing()
        if self._history.commits in _COMPARED_AT:
            self._compare(step)

    def _check_gpu(self) -> None:
        """Calls on a GPU return at once, and leave rubbish behind if they are aborted later."""
        arrays.await_gpu()
        self._raise_if_told()
        for group in generations.job_registry().groups():
            if group._state.gpu is not None and group._state.is_complete:
                group._state.gpu.check_health()

    def _observe_calls(self) -> None:
        thread = threading.get_ident()

        def look_for_changes() -> None:
            if threading.get_ident() == thread and self._journal.step is not None:
                self._changed_early.update(self._journal.find_spoilt())

        observation.observer = look_for_changes
        for group in generations.job_registry().groups():
            group._state.diversion.observe()
        frameworks.report_calls()

    def _compare(self, step: int) -> None:
        """Find sharded state now, as a loss may leave a single survivor with none to compare to."""
        self._read_comparison()
        self._refuse(frameworks.obstacle())
        self._journal.survey()
        digests = {}
        if not self._journal.refusal:
            digests = self._journal.digests()
        observer, observation.observer = observation.observer, None
        self._comparison = self._group.all_gather_object((step, digests), wait=False)
        observation.observer = observer
        self._comparison._needs_no_warning = True
        # Another rank may need a call of this one before it comes to its own commit.
        with contextlib.suppress(TaskTimeout):
            self._comparison.exception(_TIME_TO_COMPARE)
        self._read_comparison()
        if self._history.has_compared:
            self._refuse(self._history.refusal())
        self._warn_of_refusal()

    def _read_comparison(self) -> None:
        task = self._comparison
        if task is None or not task.done():
            return
        self._comparison = None
        if task.exception() is None:
            step, _ = task.result()[self._group.rank]
            self._history.compare([each[1] for each in task.result() if each and each[0] == step])

    # These are small helpers for both.

    def _is_own_generator(self, name: str, value: Any) -> bool:
        return name in self._history.own_generators and generators.is_generator(value)

    def _raise_if_told(self) -> None:
        if self._survivor.is_told:
            raise GroupDropped("the attempt is ending")

    def _refuse(self, reason: str) -> None:
        """Have all ranks restart after a loss, if a reason is given. The first reason stands."""
        self._journal.refusal = self._journal.refusal or reason

    def _warn_of_refusal(self) -> None:
        may_restart = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
        if self._journal.refusal and may_restart and self._group.rank == 0 and not self._has_warned:
            self._has_warned = True
            self._warn(f"a lost rank will restart all ranks, because {self._journal.refusal}")

    def _warn(self, text: str) -> None:
        print(f"oarlock: warning: {text}", file=sys.stderr)
