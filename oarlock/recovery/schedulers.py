"""Makes up for a scheduler's steps that a recovery has undone, if the script does not repeat them.

Many scripts step a scheduler after an epoch's last commit, and work out the epoch from
`state.step`. After a loss in the next step they go straight to the new epoch, with the old rate.
"""

from oarlock.kernels.cancellation import GroupDropped
from oarlock.recovery.journal import Journal
from oarlock.recovery.parts.large import Optimizer


class Schedulers:
    """`owed` has the count that each scheduler must reach before the next update, by its name."""

    def __init__(self, journal: Journal, owed: dict[str, int]) -> None:
        self._journal = journal
        self._owed = owed
        self._schedulers = {
            name: value
            for name, value in journal.named.items()
            if isinstance(getattr(value, "last_epoch", None), int)
        }
        for name, part in journal.named_parts.items():
            own = part.scheduler() if isinstance(part, Optimizer) else None
            if own is not None and own not in self._schedulers.values():
                self._schedulers[f"{name}'s scheduler"] = own
        self._counts_at_update: dict[str, int] = {}
        if self._schedulers:
            for optimizer in journal.optimizers:
                optimizer.before_update = self._before_update

    def catch_up(self) -> None:
        for name, count in self._owed.items():
            scheduler = self._schedulers[name]
            for _ in range(count - scheduler.last_epoch):
                if hasattr(scheduler, "num_bad_epochs"):  # Its `step` needs a metric.
                    self._journal.refuse(f"a step of state.{name} was undone, and not repeated")
                    raise GroupDropped(self._journal.refusal)
                scheduler.step()
        self._owed.clear()

    def close(self) -> None:
        """Note in `owed` how far the schedulers had come before this step's update."""
        for optimizer in self._journal.optimizers:
            optimizer.before_update = None
        counts = self._counts_at_update if self._has_updated() else self._counts()
        for name, count in counts.items():
            self._owed[name] = max(count, self._owed.get(name, count))

    def _before_update(self) -> None:
        if not self._has_updated():
            self.catch_up()
            self._counts_at_update = self._counts()

    def _has_updated(self) -> bool:
        return any(each.has_been_updated() for each in self._journal.optimizers)

    def _counts(self) -> dict[str, int]:
        return {name: each.last_epoch for name, each in self._schedulers.items()}
