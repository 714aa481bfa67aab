"""What ranks answer to a look. The question is the request `Look` in `launcher/requests.py`.

All times are in seconds since 1970, by the clock of the rank's host.
"""

from typing import Any, NamedTuple

from oarlock.rendezvous import protocol
from oarlock.rendezvous.store.ranges import Ranges, to_ranges

Shapes = tuple[tuple[int, ...], ...]
RawKind = tuple[str, str, Shapes, Shapes]  # These are the fields of a Kind.


class Batch(NamedTuple):
    """All calls that a rank has started between two times."""

    since: float
    until: float
    busy: float  # For so long in all, the rank's main thread has been running or ready to run.
    has_messages: bool  # The rank has also used send or recv.
    groups: dict[str, Ranges]  # These are the calls' groups. An empty list means all ranks.
    kinds: list[RawKind]
    # Each call has its group, its number there, an index into `kinds`, its start, and its end.
    calls: list[tuple[str, int, int, float, float | None]]


class RankAnswer(NamedTuple):
    rank: int
    has_moved: bool  # A call has started or ended since the last look.
    is_leaving: bool  # The rank is about to end, and waits until it is released.
    unread: int  # About so many calls have started since the last batch.
    batch: Batch | None
    # This is the oldest unfinished call's group, number and kind, and the main thread's line.
    waits_in: tuple[str, int, RawKind, str] | None
    places: list[tuple[str, int, str]]  # These are the lines of the calls that were asked for.
    cost: float  # The answer has taken so many seconds of the rank's time.


class HostAnswer(NamedTuple):
    host: int  # This is its position in the round.
    asked_at: float
    answered_at: float
    watched: list[int]  # These ranks can answer, whether or not they have.
    ranks: list[RankAnswer]
    is_paused: bool = False  # One of this host's ranks is in a debugger.


def read_answer(rank: int, fields: dict[str, Any]) -> RankAnswer:
    """Check the JSON object that a rank has sent. Raises KeyError or protocol.Refusal."""
    fields = fields | {"rank": rank}
    if fields["batch"] is not None:
        # Every member of a group lists all the others, which would be too much for the leader.
        members = protocol.convert(fields["batch"]["groups"], dict[str, list[int]])
        groups = {name: list(map(list, to_ranges(ranks))) for name, ranks in members.items()}
        batch = fields["batch"] | {"groups": groups}
        fields["batch"] = ["Batch", *(batch[name] for name in Batch._fields)]
    listed = ["RankAnswer", *(fields[name] for name in RankAnswer._fields)]
    answer: RankAnswer = protocol.convert(listed, RankAnswer)
    return answer


def rename_groups(answer: RankAnswer, suffix: str) -> RankAnswer:
    """Add a suffix to the name of each group, wherever the answer has one."""
    batch, waits_in = answer.batch, answer.waits_in
    if batch:
        batch = batch._replace(
            groups={group + suffix: ranks for group, ranks in batch.groups.items()},
            calls=[(call[0] + suffix, *call[1:]) for call in batch.calls],
        )
    if waits_in:
        waits_in = waits_in[0] + suffix, *waits_in[1:]
    places = [(group + suffix, number, place) for group, number, place in answer.places]
    return answer._replace(batch=batch, waits_in=waits_in, places=places)
