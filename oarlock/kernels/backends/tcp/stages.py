"""The algorithms of the `shm+tcp` backend: shared memory inside each host, and TCP between them.

The first rank of each host is its *leader*, and speaks for it to the other hosts.

Every call starts with a stage inside each host, one between the leaders, and one inside each host
again. A rank that has seen a disagreement passes it on. So a leader knows after the second stage
whether all ranks make the same call, and the others know after the third. Until then, a rank may
write only to its scratch space.
"""

from oarlock.kernels.backends.tcp import algorithms
from oarlock.kernels.backends.tcp.algorithms import Collective, Place
from oarlock.kernels.backends.tcp.schedule import NOTHING, Action, Schedule, Span, Writer

# Both of these are in bytes.
_SMALL = 256 << 10  # Copying this much is quicker than a round between the hosts.
_TINY = 16 << 10  # Sending this much, needed or not, is quicker than such a round.


def plan(place: Place, kind: str, root: int, block: int) -> Schedule:
    """Return the schedule of a call in which one rank has `block` bytes for another."""
    collective = Collective.on_arrays(kind, root, block, place.size)
    stages = _Stages(place, collective)
    table_bytes = collective.source.length * stages.width * len(place.hosts)
    if not block:
        stages.check()
    elif kind == "all_reduce":
        stages.all_reduce()
    elif kind == "broadcast":
        stages.broadcast()
    elif table_bytes <= _TINY or (kind == "all_gather" and table_bytes <= _SMALL):
        stages.share_all_sources()
    else:  # The leaders would save no bytes here, or would have to add in another order.
        stages.check()
        algorithms.write(stages.writer, collective, place.hosts)
    return stages.writer.finish()


class _Stages:
    def __init__(self, place: Place, collective: Collective) -> None:
        self.writer = Writer(place.rank, place.size)
        self.width = max(map(len, place.hosts))
        self._collective = collective
        self._hosts = place.hosts
        self._leaders = [ranks[0] for ranks in place.hosts]
        self._is_leader = place.rank in self._leaders
        # For each rank, this has the number of its host, and its own number on that host.
        self._positions = {
            rank: (host, index)
            for host, ranks in enumerate(place.hosts)
            for index, rank in enumerate(ranks)
        }
        self._host = self._positions[place.rank][0]
        self._is_alone = len(place.hosts[self._host]) == 1

    def check(self) -> None:
        self._meet_inside()
        self._between("barrier", NOTHING, NOTHING)
        self._meet_inside()

    def all_reduce(self) -> None:
        """Reduce chunk by chunk. A host works on its neighbouring chunks while one crosses."""
        writer, collective = self.writer, self._collective
        source, target = collective.source, collective.target
        chunk = algorithms.chunk_bytes("all_reduce", source.length, len(self._leaders))
        count = algorithms.count_chunks(source.length, chunk)
        slots = []
        if self._is_leader and not self._is_alone:
            slots = [writer.scratch(min(chunk, source.length)) for _ in range(2)]

        def reduce_inside(index: int) -> Span:
            """Return where the leader finds its host's total of a chunk."""
            total = own = source.part(index, chunk)
            if slots:
                total = slots[index % 2].part(0, own.length)
            self._inside(Action.REDUCE_INSIDE, own, total)
            return total

        def broadcast_inside(index: int) -> None:
            if index >= 0:
                result = target.part(index, chunk)
                self._inside(Action.BROADCAST_INSIDE, result, result)

        if count == 1:
            self._between("all_reduce", reduce_inside(0), target)
        elif self._is_leader:
            with writer.among(self._leaders):
                reduction = algorithms.Reduction(writer, collective)

                def fetch(index: int) -> None:
                    reduction.collect(index, reduce_inside(index))

                def use(index: int) -> None:
                    broadcast_inside(index - 1)
                    reduction.combine(index)

                algorithms.pipeline(writer, count, fetch, use)
                writer.wait()
        else:  # The other ranks take the same steps inside the host, in the same order.
            algorithms.pipeline(writer, count, reduce_inside, lambda i: broadcast_inside(i - 1))
        broadcast_inside(count - 1)

    def broadcast(self) -> None:
        writer, data, root = self.writer, self._collective.target, self._collective.call.root
        host, root_inside = self._positions[root]
        is_small = data.length <= _SMALL
        if not is_small:
            self.check()
        if host != self._host:
            if is_small:
                self._meet_inside()
            self._between("broadcast", data, data, host)
            self._inside(Action.BROADCAST_INSIDE, data, data)
            return
        arrived = data
        if is_small and writer.rank != root:
            arrived = writer.scratch(data.length)
        self._inside(Action.BROADCAST_INSIDE, arrived, arrived, root_inside)
        self._between("broadcast", arrived, arrived, host)
        if is_small:
            self._meet_inside()
        writer.copy(arrived, data)

    def share_all_sources(self) -> None:
        """Give every rank the whole of every source, from which it works out its own result."""
        writer = self.writer
        row = algorithms.row_of(writer, self._collective)
        # Each host has equally many rows in the table, and so some to spare unless all are alike.
        table = writer.scratch(len(self._hosts) * self.width * row.length)
        rows_here = table.part(self._host, self.width * row.length)
        self._inside(Action.GATHER_INSIDE, row, rows_here)
        if self._is_alone:
            writer.copy(row, rows_here.part(0, row.length))
        self._between("all_gather", rows_here, table)
        self._inside(Action.BROADCAST_INSIDE, table, table)
        rows = []
        for _, (host, index) in sorted(self._positions.items()):
            rows.append(table.part(host * self.width + index, row.length))
        algorithms.compute_from_rows(writer, self._collective, rows)

    def _meet_inside(self) -> None:
        self._inside(Action.BROADCAST_INSIDE, NOTHING, NOTHING)

    def _inside(self, action: Action, source: Span, target: Span, root: int = 0) -> None:
        if not self._is_alone:
            self.writer.inside(action, source, target, root)
        if not self._is_leader:  # A leader goes on to tell the other hosts.
            self.writer.stop_unless_agreed()

    def _between(self, kind: str, source: Span, target: Span, root: int = 0) -> None:
        if self._is_leader:
            call = self._collective.call._replace(kind=kind, root=root)
            with self.writer.among(self._leaders):
                algorithms.write(self.writer, Collective(call, source.length, source, target))
            self.writer.wait()
