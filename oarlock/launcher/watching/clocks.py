"""Estimates by how much each host's clock differs from the leader's, as NTP does."""

from collections import defaultdict, deque

from oarlock.launcher.watching.messages import HostAnswer

_REMEMBERED = 30  # Clocks drift, so only so many of the latest round trips count.


class Clocks:
    def __init__(self) -> None:
        # Each host has the lengths of its latest round trips, with the offset that each gives.
        self._trips: defaultdict[int, deque[tuple[float, float]]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED)
        )

    def note(self, answer: HostAnswer, sent_at: float, received_at: float) -> None:
        there = answer.asked_at - sent_at
        back = received_at - answer.answered_at
        self._trips[answer.host].append((there + back, (back - there) / 2))

    def offset(self, host: int) -> float:
        """Return what to add to a host's times. The quickest round trip gives the best guess."""
        return min(self._trips[host], default=(0.0, 0.0))[1]
