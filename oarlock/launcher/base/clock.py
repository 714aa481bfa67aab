"""The job's time, which stands still while the job is suspended or in a debugger."""

import time
from collections.abc import Callable


class Clock:
    """Tells the time, and how long the job has run. A test can pass its own `now`."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self.now = now
        self._reasons: set[str] = set()
        self._pauses: list[tuple[float, float]] = []  # when each past pause began and ended
        self._paused_at = 0.0

    @property
    def paused(self) -> bool:
        return bool(self._reasons)

    def set_paused(self, reason: str, paused: bool) -> None:
        """Add or remove one reason for a pause. The clock runs while there is none."""
        was_paused = self.paused
        if paused:
            self._reasons.add(reason)
        else:
            self._reasons.discard(reason)
        if self.paused and not was_paused:
            self._paused_at = self.now()
        elif was_paused and not self.paused:
            self._pauses.append((self._paused_at, self.now()))

    def since(self, start: float) -> float:
        """Return for how long the job has run since a reading of `now`, without the pauses."""
        end = self.now()
        if self.paused:
            end = self._paused_at
        elapsed = end - start
        for began, ended in self._pauses:
            if ended > start:
                elapsed -= ended - max(start, began)
        return max(0.0, elapsed)
