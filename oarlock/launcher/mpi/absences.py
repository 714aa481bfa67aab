"""Names the ranks that keep the others waiting in MPI_Init, where MPI itself would say nothing."""

from collections.abc import Callable

from oarlock.env.rank_id import RankId, name_rank
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.cluster.peers import Peers
from oarlock.launcher.failure.evidence import Evidence
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.requests import LongWait

_INTERVAL = 0.25
_CALL = "MPI_Init"
_ADVICE = "If only some ranks are meant to use MPI, each on its own, pass --mpi none."


class AbsenceWatch:
    """The leader runs this from when the first rank starts MPI, until all have."""

    def __init__(
        self,
        loop: Loop,
        peers: Peers,
        evidence: Callable[[], list[Evidence]],
        on_long_wait: Callable[[LongWait], None],
    ) -> None:
        self._loop = loop
        self._peers = peers
        self._evidence = evidence
        self._on_long_wait = on_long_wait
        self._began = loop.clock.now()
        loop.after(_INTERVAL, self._check)

    def _check(self) -> None:
        ranks = [each for each in self._evidence() if not RankId.from_number(each.rank).is_server]
        absent = [rank for rank in ranks if rank.mpi in ("", "offered")]
        if not absent or self._peers.is_shutting_down:
            return
        self._loop.after(_INTERVAL, self._check)
        waiters = [rank.rank for rank in ranks if rank.mpi == "active" and rank.returncode is None]
        if not waiters or self._peers.rank_failed:
            return
        if gone := next((rank for rank in absent if rank.left_cleanly), None):
            summary = f"{name_rank(gone.rank)} exited with code 0 without calling {_CALL}"
            failure = Failure("early-exit", summary, 1, detail=_ADVICE, call=_CALL, victims=waiters)
            failure.rank, failure.host, failure.log = gone.rank, gone.host, gone.log
            failure.pid = gone.script_pid
            self._peers.job_failure = failure
            return
        waited = self._loop.clock.since(self._began)
        if waited >= self._peers.round.spec.first_long_wait:
            self._on_long_wait(LongWait(waiters, _CALL, [rank.rank for rank in absent], waited))
