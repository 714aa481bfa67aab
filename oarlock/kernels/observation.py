"""Tells `oarlock.recover` of the calls on this process's groups, at no cost to the shortcuts.

A new group's shortcuts pass every call on to the general way, which reports it here. Unless there
is an observer, that ends with the group's first call.
"""

from collections.abc import Callable

calls_seen = 0  # This counts at least the first call on each group.
observer: Callable[[], None] | None = None  # This is called before each call that is seen.


class Diversion:
    """Diverts a backend's shortcuts while calls are queued, and while they are to be seen."""

    def __init__(self, divert: Callable[[bool], None]) -> None:
        self._divert = divert
        self._has_queued = False
        self.observe()

    def observe(self) -> None:
        """Have the next call seen."""
        self._is_observed = True
        self._divert(True)

    def on_queued(self, has_queued: bool) -> None:
        self._has_queued = has_queued
        self._divert(has_queued or self._is_observed)

    def on_call(self) -> None:
        global calls_seen
        if not self._is_observed:
            return
        calls_seen += 1
        if observer is not None:
            observer()
        else:
            self._is_observed = False
            self._divert(self._has_queued)
