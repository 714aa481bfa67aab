"""Learns from a job's first steps in which order the script does things.

Before each collective call, it looks at what has changed since the last commit. A loss would
interrupt the step at just such a place.
"""

import threading

from oarlock.kernels import generations, observation
from oarlock.recovery import frameworks
from oarlock.recovery.journal import Journal


class Observer:
    """Observes one call of the user's function, until it is stopped."""

    def __init__(self, journal: Journal) -> None:
        self.needs_copies = False  # A large part has changed before a call.
        self._journal = journal
        self._thread = threading.get_ident()
        self._commits = 0
        self._awaits_update = False  # The last step has left gradients, and no call has followed.
        observation.observer = self._on_call
        for group in generations.job_registry().groups():
            group._state.diversion.observe()
        frameworks.report_calls()
        for model in journal.models:
            model.report_backward_passes(True)
        journal.check_every_element()

    def stop(self) -> None:
        """Let collective calls run at full speed again."""
        observation.observer = None
        for model in self._journal.models:
            model.report_backward_passes(False)

    def on_step_without_update(self) -> None:
        self._awaits_update = True

    def on_commit(self) -> None:
        self._awaits_update = False
        self._commits += 1
        if self._commits == 1:
            self._journal.check_every_element()

    def _on_call(self) -> None:
        journal = self._journal
        if threading.get_ident() != self._thread or journal.step is None:
            return
        is_updated = any(each.has_been_updated() for each in journal.optimizers)
        if is_updated and self._awaits_update:
            journal.refuse("the optimizer steps after state.step is assigned; assign that last")
        self._awaits_update = False
        if is_updated:
            self.needs_copies = True
        # Before its first commit the function may broadcast or load weights, which is no habit.
        if self._commits and not self.needs_copies and not journal.copies_all:
            self.needs_copies = bool(journal.find_spoilt())
