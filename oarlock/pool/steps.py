"""One step of a call: a parcel is sent to some ranks, and each is followed until it is done.

Most calls have one step. After a failure, the next call begins with steps that repair the groups.
"""

import os
import signal
from collections.abc import Callable, Mapping, Sequence

from oarlock import linux
from oarlock.env.rank_id import name_ranks
from oarlock.launcher import requests
from oarlock.pool import failures, messages
from oarlock.pool.job import Link, PoolJob, Reply
from oarlock.pool.parcels import Parcel
from oarlock.pool.stranding import Stranding, StrandingFinder

# All of these are in seconds, each counted from the stage before.
_FREE_AFTER_ERROR = 0.03  # The other ranks may be just leaving a collective that has succeeded.
_INTERRUPT_AFTER_FREEING = 0.5  # Those that wait for nobody get a moment to finish by themselves.
_FREE_AFTER_INTERRUPT = 0.2  # Most ranks get their KeyboardInterrupt first.
_STUCK_AFTER = 1.0
_LOOKS_APART = 1.0


class Step:
    """`interrupts` is the call's list, which grows by an item with each interrupt."""

    def __init__(
        self, job: PoolJob, ranks: Sequence[int], interrupts: list[None], *, is_repair: bool = False
    ) -> None:
        self._job = job
        self._links = [job.links[rank] for rank in ranks]
        self._interrupts = interrupts
        self._is_repair = is_repair
        self._replies: list[Reply] = []
        self._killed: list[int] = []

    def send(self, parcel: Parcel, files: Mapping[int, str]) -> None:
        """`files` has the parcel's file by node, if it has one and the ranks are on other hosts."""
        job = self._job
        self._classes = parcel.classes
        self._number = job.last_step = job.last_step + 1
        job.session.output.expect(self._number, [link.rank for link in self._links])
        for link in self._links:
            link.inbox = self._replies
            link.is_new = link.is_new and self._is_repair
            if parcel.file is None:
                link.connection.send(messages.Run(self._number, "", []), [parcel.data])
                continue
            file = files.get(link.place.node) or linux.reopen(parcel.file.fileno(), os.getpid())
            link.connection.send(messages.Run(self._number, file, parcel.sizes))

    def is_over_within(self, seconds: float) -> bool:
        """Say whether all ranks return in this time, with nothing left for `follow` to do."""
        self._job.wait_quietly(self._has_settled, seconds)
        return len(self._replies) == len(self._links) and all(
            isinstance(reply.message, messages.Returned) and not reply.message.has_written
            for reply in self._replies
        )

    def replies(self) -> list[Reply]:
        """Return the replies in the order of the ranks, once all have returned."""
        by_rank = {reply.rank: reply for reply in self._replies}
        return [by_rank[link.rank] for link in self._links]

    def follow(self) -> None:
        """Return when all ranks have returned. Otherwise stop the others, and raise."""
        job = self._job
        stranding = self._watch()
        if stranding or self._interrupts or self._has_trouble():
            job.is_out_of_step = True
            self._stop_after_failure()
            self._stop_after_interrupt()
        interrupts = len(self._interrupts)

        def is_interrupted_again() -> bool:
            return len(self._interrupts) > interrupts

        if job.is_disrupted:
            job.await_restart(is_interrupted_again)
        self._await_output(is_interrupted_again)
        if job.session.ended:
            raise job.why_ended()
        ending = failures.Ending(self._replies, stranding, self._killed, bool(self._interrupts))
        if error := failures.explain(job, ending, self._classes):
            raise error

    def _running(self) -> list[Link]:
        return [link for link in self._links if link.inbox is not None and not link.is_lost]

    def _has_trouble(self) -> bool:
        return self._job.is_disrupted or any(reply.is_out_of_step for reply in self._replies)

    def _has_settled(self) -> bool:
        return bool(not self._running() or self._has_trouble() or self._interrupts)

    def _watch(self) -> Stranding | None:
        """Wait until the ranks have settled, or some are found to wait for others in vain."""
        job = self._job
        finder = StrandingFinder()
        while not job.wait_quietly(self._has_settled, _LOOKS_APART):
            running = self._running()
            places = {link.rank: link.located for link in running}
            idle = [rank for rank in range(job.size) if rank not in places]
            if not idle or not running:
                continue
            if stranding := finder.look(places, idle, job.waits):
                return stranding
            # The answers are there by the next look.
            job.waits = []
            if any(place and place.may_have_groups for place in places.values()):
                job.session.request(requests.ListWaits())
            for link in running:
                # A rank that holds the GIL reads nothing, and its socket must not fill up.
                if not link.owes_answer:
                    link.located = None
                    link.owes_answer = True
                    link.connection.send(messages.Locate())
        return None

    def _stop_after_failure(self) -> None:
        def is_over() -> object:
            return not self._running() or self._interrupts

        if self._tell_after(_FREE_AFTER_ERROR, is_over, messages.Free(self._number)):
            return
        if self._tell_after(
            _INTERRUPT_AFTER_FREEING, is_over, messages.Interrupt(self._number, True)
        ):
            return
        if not self._job.wait_quietly(is_over, 2 * _STUCK_AFTER):
            failed = failures.headline(self._replies)
            self._job.tell_user(f"{failed}, but {self._describe_stuck('interrupt twice')}")
            self._job.wait_quietly(is_over)

    def _stop_after_interrupt(self) -> None:
        def is_over() -> bool:
            return not self._running()

        job = self._job
        for link in self._running():
            link.owes_answer = True
            link.connection.send(messages.Interrupt(self._number, self._is_repair))
            link.connection.send(messages.Locate())
        if self._tell_after(_FREE_AFTER_INTERRUPT, is_over, messages.Free(self._number)):
            return
        # C code that holds the GIL keeps a rank from reading, but may well look out for signals.
        if deaf := [link.rank for link in self._running() if link.owes_answer]:
            job.session.request(requests.KillRanks(deaf, signal.SIGINT))
        # Even two quick interrupts kill no rank that is about to stop by itself.
        if job.wait_quietly(is_over, _STUCK_AFTER):
            return
        if len(self._interrupts) == 1:
            job.tell_user(self._describe_stuck("interrupt again"))
        job.wait_quietly(lambda: is_over() or len(self._interrupts) > 1)
        self._killed = [link.rank for link in self._running()]
        if self._killed:
            job.session.request(requests.KillRanks(self._killed))
            job.wait_quietly(is_over)

    def _tell_after(
        self, seconds: float, is_over: Callable[[], object], message: messages.ToRank
    ) -> bool:
        """Send a message to the ranks that still run after this time, unless it `is_over`."""
        if self._job.wait_quietly(is_over, seconds):
            return True
        for link in self._running():
            link.connection.send(message)
        return False

    def _describe_stuck(self, action: str) -> str:
        ranks = [link.rank for link in self._running()]
        if len(ranks) == 1:
            return f"{name_ranks(ranks)} still runs; {action} to replace it and lose its variables"
        return f"{name_ranks(ranks)} still run; {action} to replace them and lose their variables"

    def _await_output(self, give_up: Callable[[], bool]) -> None:
        """Have what the ranks have printed come before the call's end."""
        job = self._job
        writers = [reply.rank for reply in self._replies if reply.message.has_written]
        if job.session.in_notebook:
            self._await_cell(writers, give_up)
        elif writers:
            job.session.request(requests.FlushOutput(self._number))
            job.wait_quietly(lambda: job.flushed_step >= self._number or give_up())

    def _await_cell(self, writers: list[int], give_up: Callable[[], bool]) -> None:
        """A notebook is told where each rank's output ends, unless the rank's host is lost."""
        job = self._job
        output = job.session.output
        job.wait_quietly(lambda: output.has_all_of(writers) or job.is_disrupted or give_up())
        if lost := [link.rank for link in self._links if link.is_lost]:
            job.wait_quietly(lambda: output.has_all_of(writers + lost), _STUCK_AFTER)
        output.flush()
