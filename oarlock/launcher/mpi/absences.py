"""Finds the ranks that keep the others waiting in MPI, where MPI itself would say nothing.

Those are the ranks that are late for its start, and those that exit without MPI_Finalize. Neither
is a mistake in itself, because a script may import mpi4py and have no use for a world. So one rank
may go on alone, but never two: in separate worlds they would compute wrong results.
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
_IF_ALONE = "If only some ranks are meant to use MPI, each on its own, pass --mpi none."


class AbsenceWatch:
    """The leader runs this from when the first rank wants MPI.

    `leave_alone` gets the only rank that imports mpi4py, and the reason why it can have no world.
    """

    def __init__(
        self,
        loop: Loop,
        requests: RequestRouter,
        peers: Peers,
        evidence: Callable[[], list[Evidence]],
        leave_alone: Callable[[int, str], None],
    ) -> None:
        self._loop = loop
        self._requests = requests
        self._peers = peers
        self._evidence = evidence
        self._leave_alone = leave_alone
        self._lone_rank: int | None = None
        self._began = loop.clock.now()
        self._have_all_started = False
        self._skipped_at: float | None = None
        self._deadlocked: set[int] = set()
        loop.after(_INTERVAL, self._check)
        loop.after(_FIRST_SEARCH, self._search_for_deadlock)

    @property
    def _is_ending(self) -> bool:
        peers = self._peers
        return peers.is_shutting_down or peers.rank_failed or peers.job_failure is not None

    def _ranks(self) -> list[Evidence]:
        return [each for each in self._evidence() if not RankId.from_number(each.rank).is_server]

    def _check(self) -> None:
        if self._is_ending:
            return
        self._loop.after(_INTERVAL, self._check)
        if self._lone_rank is not None:
            self._check_others(self._lone_rank)
        elif not self._have_all_started:
            self._check_start(self._ranks())
        elif self._peers.first_finish is not None:
            self._check_end(self._ranks())

    def _check_start(self, ranks: list[Evidence]) -> None:
        waiters = _in_mpi(ranks)
        absent = [rank for rank in ranks if rank.mpi in ("", "offered")]
        self._have_all_started = all(rank.mpi in ("active", "finalized") for rank in ranks)
        if not waiters or not absent:
            return
        exited = [rank for rank in absent if rank.left_cleanly]
        # A wrapper may have hidden that its script failed before it came to the import.
        failed = [rank for rank in exited if rank.trouble_at is not None]
        gone = next(iter(failed or exited), None)
        waited = self._loop.clock.since(self._began)
        is_single = [rank.mpi for rank in waiters] == ["importing"]
        if gone and (failed or not is_single):
            self._fail(gone, "MPI_Init", waiters, "MPI_Init", _IF_ALONE)
        elif gone and not gone.mpi:
            cause = f"{name_rank(gone.rank)} has exited without importing mpi4py"
            self._go_alone(waiters[0].rank, cause)
        elif waited >= self._peers.round.spec.first_long_wait:
            self._requests.submit(LongWait(_numbers(waiters), "MPI_Init", _numbers(absent), waited))

    def _check_others(self, lone_rank: int) -> None:
        """No other rank is let go, so the job cannot end before this has seen a second import."""
        if others := [rank.rank for rank in _in_mpi(self._ranks()) if rank.rank != lone_rank]:
            self._refuse(
                f"{name_ranks(others)} imported mpi4py after {name_rank(lone_rank)} had gone on "
                "alone in MPI's world"
            )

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

    def _go_alone(self, rank: int, cause: str) -> None:
        self._lone_rank = rank
        self._leave_alone(rank, cause)

    def _refuse(self, summary: str) -> None:
        advice = f"Import mpi4py on all ranks, before any of them waits or exits.\n{_IF_ALONE}"
        self._peers.job_failure = Failure("start", summary, 2, detail=advice)

    def _fail(
        self, gone: Evidence, skipped: str, waiters: list[Evidence], call: str, advice: str
    ) -> None:
        summary = f"{name_rank(gone.rank)} exited with code 0 without calling {skipped}"
        failure = Failure("early-exit", summary, 1, detail=advice, call=call)
        failure.victims = _numbers(waiters)
        self._peers.job_failure = with_culprit(failure, gone)

    def _search_for_deadlock(self) -> None:
        """Look for ranks that cannot import mpi4py, because they wait for one that is doing so."""
        if not self._have_all_started and not self._is_ending:
            self._requests.submit(GetStatus(), self._on_status)

    def _on_status(self, job: JobStatus) -> None:
        ranks = self._ranks()
        importing = {rank.rank for rank in _in_mpi(ranks) if rank.mpi == "importing"}
        absent = {rank.rank for rank in ranks if not rank.mpi}
        if not importing or not absent or self._lone_rank is not None or self._is_ending:
            return
        waiting = {each.rank for each in job.ranks if importing.intersection(each.waiting_for)}
        # A status may be a moment old, so a wait counts only if it is seen twice.
        stuck = waiting & absent & self._deadlocked
        if not stuck:
            self._deadlocked = waiting & absent
            pause = min(self._loop.clock.since(self._began), _LONGEST_PAUSE)
            self._loop.after(pause, self._search_for_deadlock)
        elif len(importing) == 1:
            self._go_alone(importing.pop(), f"{name_ranks(stuck)} did not import mpi4py")
        else:
            self._refuse(
                f"{name_ranks(importing)} imported mpi4py, while {name_ranks(stuck)} waited for "
                "them in a collective call"
            )


def _in_mpi(ranks: list[Evidence]) -> list[Evidence]:
    running = [rank for rank in ranks if rank.returncode is None]
    return [rank for rank in running if rank.mpi in ("importing", "active")]


def _numbers(ranks: list[Evidence]) -> list[int]:
    return [rank.rank for rank in ranks]
