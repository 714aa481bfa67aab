"""`oarlock.recover`, which calls a function again when a rank has been replaced.

meet ──▶ the function ──▶ wait for the other ranks to finish ──▶ return
 ▲            │ a rank is lost
 │            ▼
 └─ wait for the next attempt ◀── roll back ◀── drop and destroy all groups
"""

import contextlib
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

from oarlock.env.parallel import ParallelEnv
from oarlock.env.rank_id import name_ranks
from oarlock.errors import CollectiveTimeout, Error
from oarlock.kernels import generations, unseen_errors, world
from oarlock.kernels.cancellation import GroupDropped
from oarlock.kernels.group import Group
from oarlock.kernels.peers.monitor import Timeout
from oarlock.linux.processes import seconds_since_boot, start_of
from oarlock.recovery import arrays, comparison, frameworks, generators, sharing, waits
from oarlock.recovery.comparison import Differences
from oarlock.recovery.journal import Journal
from oarlock.recovery.prelude import Prelude
from oarlock.recovery.sharing import Arrival, History
from oarlock.recovery.state import State, check_step
from oarlock.recovery.steps import Steps
from oarlock.recovery.survivor import Survivor, is_effect

T = TypeVar("T")

# A new rank has this many seconds to reach `recover`, and five times what this rank has needed.
_TIME_TO_ARRIVE = 60.0
_TIME_TO_HEAR = 1.0  # After a doubtful error, a rank waits so many seconds for news of a loss.
_HOW = "left its groups to recover"

_calls = 0
_is_running = False


def recover(function: Callable[[State], T], /, *, step: int, **state: Any) -> T:
    """Return `function(state)`, and call it again whenever a lost rank has been replaced.

    The keywords become the attributes of `state`: objects with a `state_dict`, arrays, or anything
    picklable. The function makes its groups and wrappers, and adds to `state.step` at the end of
    each step. After a loss, all ranks go on from the last step that a survivor has finished.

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
        self._has_survived = False
        self._has_warned = False
        self._journal = journal = Journal(state)
        journal.survey()
        if _calls > 1:
            journal.refuse("a new rank would begin in the script's earlier call of oarlock.recover")
        journal.refuse(self._prelude.refusal)
        journal.commit(state.step)  # This finds values that cannot be copied.
        journal.step = None  # Only the other ranks know whether this state is the latest.

    def run(self, function: Callable[[State], T]) -> T:
        while True:
            try:
                return self._meet_and_call(function)
            except Exception as error:
                if not self._is_loss(error) or not self._outlive_attempt(error):
                    raise
                traceback.clear_frames(error.__traceback__)  # They hold wrappers and activations.

    def _meet_and_call(self, function: Callable[[State], T]) -> T:
        group = self._connect()  # The script never sees this one.
        self._survivor.met()
        self._agree_on_state(group)
        self._warn_of_refusal()
        steps = Steps(
            self._journal,
            self._streams,
            self._history,
            group,
            self._survivor,
            self._warn_of_refusal,
        )
        result = steps.call(function)
        # A rank that is lost before it has finished still needs the state, so this one stays.
        self._survivor.raise_if_told()
        comparison.await_last(group)
        frameworks.release_destroyed()
        return result

    # These methods run before each call of the function.

    def _connect(self) -> Group:
        frameworks.allow()
        self._survivor.raise_if_told()
        registry = generations.job_registry()
        timeout = Timeout()
        name = f"recover {ParallelEnv().attempt} {_calls}"
        if self._has_survived:
            with self._limited_wait(timeout):
                self._prelude.repeat()
                group = world.connect(registry, "cpu", name, timeout)
        else:
            group = world.connect(registry, "cpu", name, timeout)
        registry.add(group)
        frameworks.renew_keys()
        return group

    @contextlib.contextmanager
    def _limited_wait(self, timeout: Timeout) -> Iterator[None]:
        """Bound a survivor's wait for new ranks, which may be waiting for it somewhere else."""
        # The script's own timeout is meant for steps, and may be too short for a rank to start.
        scripts = generations.job_registry().timeout
        usual = scripts.seconds, timeout.seconds
        scripts.seconds = timeout.seconds = _TIME_TO_ARRIVE + 5 * self._time_to_start
        try:
            yield
        except CollectiveTimeout:
            self._journal.refuse(
                "a new rank has not reached oarlock.recover; does it wait for the others?"
            )
            raise
        finally:
            scripts.seconds, timeout.seconds = usual

    def _agree_on_state(self, group: Group) -> None:
        """Leave all ranks with the same state, and commit it."""
        journal = self._journal
        digests = {}
        if journal.step is not None or not self._has_survived:
            digests = journal.digests()
        mine = Arrival(journal.step, digests, self._streams.own_origins, journal.uses_gpu)
        arrivals: list[Arrival] = group.all_gather_object(mine)
        step = sharing.choose_step(arrivals)
        if step is not None:
            self._share(group, arrivals, step)
        elif self._has_survived:
            self._give_up("no survivor has the state")
        else:
            self._begin_history(arrivals)

        history = self._history
        if history.size != group.size:  # New hosts have yet to be observed and compared.
            history.size = group.size
            history.commits = 0
        for rank, arrival in enumerate(arrivals):
            history.origins.setdefault(rank, arrival.origins)
        self._streams.follow(history.origins[group.rank], history.own_generators, self._state.step)
        for part in journal.named_parts.values():
            part.enter_attempt()
        journal.survey()
        journal.commit(self._state.step)
        if step is not None:
            self._survivor.resumed(step)

    def _begin_history(self, arrivals: list[Arrival]) -> None:
        differences = Differences.at_start([each.digests for each in arrivals])
        values = self._journal.originals
        own = {name for name in differences.began_unequal if generators.is_generator(values[name])}
        differences.began_unequal -= own
        self._adopt(History(differences=differences, own_generators=own))

    def _adopt(self, history: History) -> None:
        self._history = history
        journal = self._journal
        journal.copies_all = history.copies_all
        journal.own_generators = {name: journal.originals[name] for name in history.own_generators}

    def _share(self, group: Group, arrivals: list[Arrival], step: int) -> None:
        """Copy the state of this step to the ranks that lack it, unless it is sharded."""
        holders = [rank for rank, each in enumerate(arrivals) if each.step == step]
        lacking = [rank for rank, each in enumerate(arrivals) if each.step != step]
        giver = holders[0]
        self._adopt(group.broadcast_object(self._history, giver))
        differences = self._history.differences
        differences.compare([arrivals[rank].digests for rank in holders])
        refusal = differences.refusal()
        if len(holders) == 1 and self._history.size > 1:
            refusal = refusal or differences.refusal_of_single(arrivals[giver].digests)
        if refusal:
            self._give_up(refusal)

        if group.rank in lacking:
            sharing.take(group.subgroup([giver, *lacking]), self._journal)
            self._state._step = step
        elif group.rank == giver and lacking:
            sharing.give(group.subgroup([giver, *lacking]), self._journal)
            if differences.drifted:
                names = ", ".join(f"state.{name}" for name in sorted(differences.drifted))
                _warn(
                    f"{names} differed between the ranks, and {name_ranks(lacking)} got the values "
                    f"of rank {giver}"
                )

    def _give_up(self, reason: str) -> NoReturn:
        """End this attempt, and have all ranks restart."""
        self._journal.refuse(reason)
        raise GroupDropped(reason)

    # These methods run after an error.

    def _is_loss(self, error: Exception) -> bool:
        if self._survivor.is_told or is_effect(error):
            return True
        # A framework has many ways to say that it cannot reach a peer, and the agent may be slower.
        if re.search(r"(?i)gloo|nccl|store|socket", f"{type(error).__name__} {error}"):
            waits.dropped.wait(_TIME_TO_HEAR)
        return self._survivor.is_told

    def _outlive_attempt(self, error: Exception) -> bool:
        """Leave all groups, and return True once this process is a rank of the next attempt."""
        journal = self._journal
        journal.refuse(frameworks.obstacle())
        frameworks.drop(_HOW)
        frameworks.destroy()
        unseen_errors.forget()  # The report of the loss explains the calls that it has failed.
        differences = self._history.differences
        journal.refuse(differences.refusal())
        journal.survey()
        if not journal.refusal:
            self._roll_back()
        # With more ranks, it shows only in the next attempt whether a single one has survived.
        if journal.step is not None and self._history.size == 2:
            journal.refuse(differences.refusal_of_single(journal.digests()))
        if not self._survivor.wait(error, journal.step, journal.refusal):
            return False
        self._has_survived = True
        return True

    def _roll_back(self) -> None:
        journal = self._journal
        if journal.uses_gpu:
            arrays.await_gpu()
        if flaw := journal.roll_back():
            _warn(f"this rank's state is of no use, because {flaw}")

    def _warn_of_refusal(self) -> None:
        if self._has_warned or not self._journal.refusal:
            return
        self._has_warned = True
        may_restart = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
        if may_restart and ParallelEnv().rank == 0:
            _warn(f"a lost rank will restart all ranks, because {self._journal.refusal}")


def _warn(text: str) -> None:
    print(f"oarlock: warning: {text}", file=sys.stderr)
