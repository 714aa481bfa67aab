"""What happens while the user's function runs, each time that it assigns `state.step`."""

from collections.abc import Callable
from typing import TypeVar

from oarlock.kernels import generations, observation
from oarlock.kernels.group import Group
from oarlock.recovery import arrays, frameworks
from oarlock.recovery.comparison import Comparison
from oarlock.recovery.generators import Streams
from oarlock.recovery.journal import Journal
from oarlock.recovery.observer import Observer
from oarlock.recovery.schedulers import Schedulers
from oarlock.recovery.sharing import History
from oarlock.recovery.state import State
from oarlock.recovery.survivor import Survivor

T = TypeVar("T")

# Both of these count commits.
_OBSERVED = 100
_COMPARED_AT = frozenset({2, 4} | {8**power for power in range(16)})


class Steps:
    """Follows one call of the function, which begins at a commit that all ranks share."""

    def __init__(
        self,
        journal: Journal,
        streams: Streams,
        history: History,
        group: Group,
        survivor: Survivor,
        warn_of_refusal: Callable[[], None],
    ) -> None:
        self._journal = journal
        self._streams = streams
        self._history = history
        self._group = group
        self._survivor = survivor
        self._warn_of_refusal = warn_of_refusal
        self._is_first = True
        self._was_told = False
        self._schedulers = Schedulers(journal, history.owed)
        self._comparison: Comparison | None = None
        self._observer: Observer | None = None
        if history.commits < _OBSERVED:
            self._observer = Observer(journal)

    def call(self, function: Callable[[State], T]) -> T:
        self._journal.state._on_step = self._on_step
        self._survivor.begin_steps()
        try:
            with self._streams.data_loaders_aside():
                result = function(self._journal.state)
            self._schedulers.catch_up()
            return result
        finally:
            self._close()

    def _close(self) -> None:
        self._journal.state._on_step = None
        self._schedulers.close()
        self._stop_observing()
        self._read_comparison()

    def _on_step(self, step: int) -> None:
        journal = self._journal
        self._survivor.end_step()
        self._streams.advance(step)
        if self._is_first:  # The function may have moved, wrapped or sharded the model.
            self._is_first = False
            journal.survey()
        is_pending = not journal.refusal and journal.has_pending_gradients()
        if is_pending and journal.optimizers:
            # Each rank has gradients of its own now, so a recovery goes back to the last update.
            if self._observer:
                self._observer.on_step_without_update()
        else:
            self._commit(step, lacks_gradients=is_pending)
        if journal.refusal:
            self._warn_of_refusal()
        # The rest of the loop's body should run, so it is the next collective call that raises.
        # Only a loop without any is stopped here.
        if self._was_told:
            self._survivor.raise_if_told()
        self._was_told = self._survivor.is_told

    def _commit(self, step: int, lacks_gradients: bool) -> None:
        journal, history = self._journal, self._history
        if journal.uses_gpu:
            self._check_gpu()
        if self._observer and self._observer.needs_copies:
            journal.copies_all = history.copies_all = True
        journal.commit(step, lacks_gradients)
        history.commits += 1
        if history.commits in _COMPARED_AT:
            self._compare(step)
        if self._observer:
            self._observer.on_commit()
            if history.commits == _OBSERVED:
                self._stop_observing()

    def _check_gpu(self) -> None:
        """Calls on a GPU return at once, and leave rubbish behind if they are aborted later."""
        arrays.await_gpu()
        self._survivor.raise_if_told()
        for group in generations.job_registry().groups():
            if group._state.gpu is not None and group._state.is_complete:
                group._state.gpu.check_health()

    def _compare(self, step: int) -> None:
        self._read_comparison()
        self._journal.refuse(frameworks.obstacle())
        self._journal.survey()
        # This call is not one of the script's.
        observer, observation.observer = observation.observer, None
        self._comparison = Comparison(self._group, step, self._journal.digests())
        observation.observer = observer
        self._read_comparison()

    def _read_comparison(self) -> None:
        if self._comparison and (everyones := self._comparison.result()):
            self._comparison = None
            differences = self._history.differences
            differences.compare(everyones)
            if differences.has_compared:
                self._journal.refuse(differences.refusal())

    def _stop_observing(self) -> None:
        if self._observer:
            self._observer.stop()
            self._observer = None
