"""Finds the ranks that keep the others waiting in MPI, where MPI itself would say nothing.

Those are the ranks that are late for its start, and those that exit without MPI_Finalize. Neither
is a mistake in itself, because a script may import mpi4py and have no use for a world.
"""

from collections.abc import Callable

from oarlock.env.rank_id import RankId, name_rank, name_ranks
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.cluster.peers import Peers
from oarlock.launcher.failure.blame import with_culprit
from oarlock.launcher.failure.evidence import Evidence
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.jobs.status import JobStatus
from oarlock.launcher.requests import GetStatus, LongWait, RequestRouter
from oarlock.text import duration

_INTERVAL = 0.25
_FIRST_SEARCH = 1.0  # Asking all hosts for their waits is dear, so each pause is twice the last.
_LONGEST_PAUSE = 30.0
_TIME_TO_FOLLOW = 10.0  # After an exit without MPI_Finalize, the others have so long to exit too.


class AbsenceWatch:
    """The leader runs this from when the first rank wants MPI.

    `call_off` gets the reason why the Pythons that are importing mpi4py can have no world.
    """

    def __init__(
        self,
        loop: Loop,
        requests: RequestRouter,
        peers: Peers,
        evidence: Callable[[], list[Evidence]],
        call_off: Callable[[str], None],
    ) -> None:
        self._loop = loop
        self._requests = requests
        self._peers = peers
        self._evidence = evidence
        self._on_call_off = call_off
        self._is_called_off = False
        self._began = loop.clock.now()
        self._have_all_started = False
        self._skipped_at: float | None = None
        self._deadlocked: set[int] = set()
        loop.after(_INTERVAL, self._check)
        loop.after(_FIRST_SEARCH, self._search_for_deadlock)

    def _ranks(self) -> list[Evidence]:
        return [each for each in self._evidence() if not RankId.from_number(each.rank).is_server]

    def _check(self) -> None:
        if self._is_called_off or self._peers.is_shutting_down or self._peers.rank_failed:
            return
        self._loop.after(_INTERVAL, self._check)
        if not self._have_all_started:
            self._check_start(self._ranks())
        elif self._peers.first_finish is not None:
            self._check_end(self._ranks())

    def _check_start(self, ranks: list[Evidence]) -> None:
        waiters = [rank for rank in ranks if rank.mpi in ("importing", "active")]
        waiters = [rank for rank in waiters if rank.returncode is None]
        absent = [rank for rank in ranks if rank.mpi in ("", "offered")]
        self._have_all_started = all(rank.mpi in ("active", "finalized") for rank in ranks)
        if not waiters or not absent:
            return
        gone = next((rank for rank in absent if rank.left_cleanly), None)
        waited = self._loop.clock.since(self._began)
        if gone and any(rank.mpi == "active" for rank in waiters):
            advice = "If only some ranks are meant to use MPI, each on its own, pass --mpi none."
            self._fail(gone, "MPI_Init", waiters, "MPI_Init", advice)
        elif gone and not gone.mpi:
            self._call_off(f"{name_rank(gone.rank)} has exited without importing mpi4py")
        elif waited >= self._peers.round.spec.first_long_wait:
            self._requests.submit(LongWait(_numbers(waiters), "MPI_Init", _numbers(absent), waited))

    def _check_end(self, ranks: list[Evidence]) -> None:
        gone = next((rank for rank in ranks if rank.has_skipped_mpi_finalize), None)
        waiters = [rank for rank in ranks if rank.mpi == "active" and rank.returncode is None]
        if gone is None or not waiters or self._peers.round.spec.exit_timeout:
            return
        if self._skipped_at is None:
            self._skipped_at = self._loop.clock.now()
        if self._loop.clock.since(self._skipped_at) >= _TIME_TO_FOLLOW:
            advice = (
                f"The others still ran {duration(_TIME_TO_FOLLOW)} later. If they do not need that "
                "rank, pass a longer --exit-timeout, or --mpi none."
            )
            self._fail(gone, "MPI_Finalize", waiters, "MPI", advice)

    def _call_off(self, cause: str) -> None:
        self._is_called_off = True
        self._on_call_off(cause)

    def _fail(
        self, gone: Evidence, skipped: str, waiters: list[Evidence], call: str, advice: str
    ) -> None:
        summary = f"{name_rank(gone.rank)} exited with code 0 without calling {skipped}"
        failure = Failure("early-exit", summary, 1, detail=advice, call=call)
        failure.victims = _numbers(waiters)
        self._peers.job_failure = with_culprit(failure, gone)

    def _search_for_deadlock(self) -> None:
        """Look for ranks that cannot import mpi4py, because they wait for one that is doing so."""
        if not self._have_all_started and not self._peers.is_shutting_down:
            self._requests.submit(GetStatus(), self._on_status)

    def _on_status(self, job: JobStatus) -> None:
        ranks = self._ranks()
        importing = {rank.rank for rank in ranks if rank.mpi == "importing"}
        absent = {rank.rank for rank in ranks if not rank.mpi}
        if not importing or not absent:
            return
        waiting = {each.rank for each in job.ranks if importing.intersection(each.waiting_for)}
        # A status may be a moment old, so a wait counts only if it is seen twice.
        if stuck := waiting & absent & self._deadlocked:
            self._call_off(f"{name_ranks(stuck)} did not import mpi4py")
            return
        self._deadlocked = waiting & absent
        pause = min(self._loop.clock.since(self._began), _LONGEST_PAUSE)
        self._loop.after(pause, self._search_for_deadlock)


def _numbers(ranks: list[Evidence]) -> list[int]:
    return [rank.rank for rank in ranks]
