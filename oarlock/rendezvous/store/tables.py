"""The tables of the ranks' entries, in which each rank looks up only those that it needs."""

import itertools
from typing import Any

from oarlock.rendezvous.protocol import Refusal
from oarlock.rendezvous.store.messages import Entry


class Tables:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._tables: dict[int, dict[int, Entry]] = {}
        self._by_process: dict[tuple[int, int], int] = {}  # by rank and pid
        self._generation = 0

    def keep(self, generation: int, entries: dict[int, Entry]) -> int:
        """Keep a new table, and return its number."""
        # A rank may read a table after its generation has ended, but not once it is in the next.
        if generation != self._generation:
            self._generation = generation
            self._tables.clear()
            self._by_process.clear()
        number = next(self._numbers)
        self._tables[number] = entries
        for rank, entry in entries.items():
            if entry.pid is not None:
                self._by_process[rank, entry.pid] = number
        return number

    def look_up(self, table: int, ranks: list[int]) -> list[Any] | None:
        """Return the values of some entries, or None if the table is out of date."""
        if table not in self._tables:
            return None
        entries = self._tables[table]
        if len(ranks) > len(entries) or not all(rank in entries for rank in ranks):
            raise Refusal(f"table {table} lacks some of these ranks")
        return [entries[rank].value for rank in ranks]

    def of_process(self, rank: int, pid: int) -> int | None:
        """Return the latest table whose entry for a rank has named this process."""
        return self._by_process.get((rank, pid))
