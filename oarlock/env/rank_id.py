"""Identifies each process of a job, which is either a trainer or a parameter server."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from oarlock.text import as_ranges

# This offset is part of outcome.json and of `oarlock ps --json`, so it can never change.
_SERVER_OFFSET = 1_000_000


class RankId(NamedTuple):
    """A process's role, and its position among the job's processes of that role.

    Messages, JSON files and collectives carry a single integer instead, the `number`. A trainer's
    number is its rank, and server 2 has the number 1,000,002. Only this class knows that rule.
    """

    role: Literal["trainer", "server"]
    index: int  # type: ignore[assignment]  # The field hides the tuple's method of that name.

    @classmethod
    def from_number(cls, number: int) -> "RankId":
        if number >= _SERVER_OFFSET:
            return cls("server", number - _SERVER_OFFSET)
        return cls("trainer", number)

    @property
    def number(self) -> int:
        if self.is_server:
            return _SERVER_OFFSET + self.index
        return self.index

    @property
    def is_server(self) -> bool:
        return self.role == "server"

    @property
    def tag(self) -> str:
        """The short form for a column or the start of a line: '3', or 's0' for a server."""
        if self.is_server:
            return f"s{self.index}"
        return str(self.index)


def name_ranks(numbers: Iterable[int]) -> str:
    """Name processes for a message, as in 'rank 3' or 'ranks 0-2, 5 and server 1'."""
    ids = [RankId.from_number(number) for number in sorted(set(numbers))]
    trainers = [each.index for each in ids if not each.is_server]
    servers = [each.index for each in ids if each.is_server]
    if not servers:
        return _name_indexes("rank", trainers)
    if not trainers:
        return _name_indexes("server", servers)
    return f"{_name_indexes('rank', trainers)} and {_name_indexes('server', servers)}"


def name_rank(number: int) -> str:
    return name_ranks([number])


def tag_ranks(numbers: Iterable[int]) -> str:
    """Return the short form for the start of a line that several share, as in '0-2,5,s1'."""
    ids = [RankId.from_number(number) for number in sorted(numbers)]
    trainers = as_ranges([each.index for each in ids if not each.is_server])
    return ",".join([*trainers, *(each.tag for each in ids if each.is_server)])


def _name_indexes(noun: str, indexes: list[int]) -> str:
    if len(indexes) != 1:
        noun += "s"
    return f"{noun} {', '.join(as_ranges(indexes))}"
