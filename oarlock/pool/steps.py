"""One step of a call: a parcel is sent to some ranks, and each is followed until it is done.

Most calls have one step. After a failure, the next call begins with steps that repair the groups.
"""

import _thread
import os
import select
import signal
import time
from collections.abc import Callable, Mapping, Sequence

from oarlock import linux
from oarlock.env.rank_id import name_ranks
from oarlock.launcher import requests
from oarlock.pool import connection, failures, messages
from oarlock.pool.absences import Absence, AbsenceFinder
from oarlock.pool.job import PoolJob
from oarlock.pool.links import Link, Reply
from oarlock.pool.parcels import Parcel

# All of these are in seconds, each counted from the stage before.
_FREE_AFTER_ERROR = 0.03  # The other ranks may be just leaving a collective that has succeeded.
_INTERRUPT_AFTER_FREEING = 0.5  # Those that wait for nobody get a moment to finish by themselves.
_FREE_AFTER_INTERRUPT = 0.2  # Most ranks get their KeyboardInterrupt first.
_STUCK_AFTER = 1.0
_KILL_AFTER = 0.3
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
        self._has_signalled = False

    def send(self, parcel: Parcel, files: Mapping[int, str]) -> None:
        """`files` has the parcel's file by node, if it has one and the ranks are on other hosts."""
        job = self._job
        self._classes = parcel.classes
        self._number = job.last_step = job.last_step + 1
        job.session.output.expect(self._number, [link.rank for link in self._links])
        if parcel.file is None:
            pieces = connection.encode(messages.Run(self._number, "", []), [parcel.data])
        for link in self._links:
            if parcel.file:
                file = files.get(link.place.node) or linux.reopen(parcel.file.fileno(), os.getpid())
                pieces = connection.encode(messages.Run(self._number, file, parcel.sizes), [])
            link.owes_reply = True
            link.is_new = link.is_new and self._is_repair
            link.calls.send_encoded(pieces)

    def is_over_within(self, seconds: float) -> bool:
        """Say whether all ranks return in this time, with nothing left for `follow` to do."""
        deadline = time.monotonic() + seconds
        awaited = {link.calls.fileno(): link for link in self._links}
        if -1 in awaited:
            return False
        poll = select.poll()
        for descriptor in awaited:
            poll.register(descriptor, select.POLLIN)
        while len(self._replies) < len(self._links):
            ready = poll.poll(1000 * max(0, deadline - time.monotonic()))
            if not ready:
                return False
            for descriptor, _ in ready:
                poll.unregister(descriptor)
                if not awaited[descriptor].calls.has_whole_message():
                    return False
                message = self._receive(awaited[descriptor])
                if message.has_written or isinstance(message, messages.Failed):
                    return False
        return True

    def replies(self) -> list[Reply]:
        """Return the replies in the order of the ranks, once all have returned."""
        by_rank = {reply.rank: reply for reply in self._replies}
        return [by_rank[link.rank] for link in self._links]

    def follow(self) -> None:
        """Return when all ranks have returned. Otherwise stop the others, and raise."""
        job = self._job
        for link in self._running():
            _thread.start_new_thread(self._await_reply, (link,))
        absence = self._watch(self._has_settled)
        must_stop = bool(absence or self._interrupts or self._has_trouble())
        if must_stop:
            job.is_out_of_step = True
            job.session.output.refuse_prompts()
            self._stop_after_failure()
            self._stop_after_interrupt()
        interrupts = len(self._interrupts)

        def is_interrupted_again() -> bool:
            return len(self._interrupts) > interrupts

        if self._has_signalled:  # The signal must not come so late that it hits the next call.
            self._await_agents(is_interrupted_again)
        if job.is_disrupted:
            job.await_restart(is_interrupted_again)
        self._await_output(is_interrupted_again)
        if job.session.ended:
            raise job.why_ended()
        ending = failures.Ending(self._replies, absence, must_stop and interrupts > 0)
        if error := failures.explain(job, ending, self._classes):
            raise error

    def abandon(self) -> None:
        """Give up the ranks that still run, whose replies would be taken for a later call's."""
        for link in self._running():
            link.hang_up()

    def _await_reply(self, link: Link) -> None:
        try:
            self._receive(link)
        except MemoryError:
            self._job.tell_user(f"this process has no memory for the result of rank {link.rank}")
            link.hang_up()
        except EOFError:
            link.hang_up()
        self._job.session.notify()

    def _receive(self, link: Link) -> messages.CallsToCaller:
        message, frames = link.calls.receive()
        reply = Reply(link.rank, message, frames, not self._job.was_disrupted)
        self._replies.append(reply)
        link.owes_reply = False
        return reply.message

    def _running(self) -> list[Link]:
        return [link for link in self._links if link.owes_reply and not link.is_lost]

    def _is_over(self) -> bool:
        return not self._running()

    def _has_trouble(self) -> bool:
        return self._job.is_disrupted or any(reply.is_out_of_step for reply in self._replies)

    def _has_settled(self) -> bool:
        return bool(not self._running() or self._has_trouble() or self._interrupts)

    def _watch(self, is_over: Callable[[], object]) -> Absence | None:
        """Wait until it `is_over`, or some ranks are found to wait for others in vain."""
        job = self._job
        finder = AbsenceFinder()
        while not job.wait_quietly(is_over, _LOOKS_APART):
            running = self._running()
            places = {link.rank: link.located for link in running}
            idle = [rank for rank in range(job.size) if rank not in places]
            if not idle or not running:
                continue
            if absence := finder.look(places, idle, job.waits):
                return absence
            # The answers are there by the next look.
            job.waits = []
            if any(place is None or place.may_have_groups for place in places.values()):
                job.session.request(requests.ListWaits())
            for link in running:
                # A rank that holds the GIL reads nothing, and its socket must not fill up.
                if not link.owes_location:
                    link.located = None
                    link.owes_location = True
                    link.control.send(messages.Locate())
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
        job = self._job
        for link in self._running():
            link.owes_location = True
            link.control.send(messages.Interrupt(self._number, self._is_repair))
            link.control.send(messages.Locate())
        if self._tell_after(_FREE_AFTER_INTERRUPT, self._is_over, messages.Free(self._number)):
            return
        # C code that holds the GIL keeps a rank from reading, but may well look out for signals.
        if deaf := [link.rank for link in self._running() if link.owes_location]:
            job.session.request(requests.KillRanks(deaf, signal.SIGINT))
            self._has_signalled = True
        # Even two quick interrupts kill no rank that is about to stop by itself.
        if job.wait_quietly(self._is_over, _STUCK_AFTER):
            return
        if len(self._interrupts) == 1:
            job.tell_user(self._describe_stuck("interrupt again"))
        self._stop_after_second_interrupt()

    def _stop_after_second_interrupt(self) -> None:
        """Killing costs a rank its variables, so the gentler ways are tried once more."""

        def is_over_or_repeated() -> bool:
            return self._is_over() or len(self._interrupts) > 1

        job = self._job
        self._watch(is_over_or_repeated)  # A handler may wait for a rank that has left.
        self._tell(messages.Free(self._number, spares_handlers=False))
        job.wait_quietly(is_over_or_repeated)
        self._tell(messages.Interrupt(self._number, self._is_repair))
        if job.wait_quietly(self._is_over, _KILL_AFTER):
            return
        stuck = self._running()
        for link in stuck:
            link.was_stuck = True
        job.session.request(requests.KillRanks([link.rank for link in stuck]))
        job.wait_quietly(self._is_over)

    def _tell(self, message: messages.ControlToRank) -> None:
        for link in self._running():
            link.control.send(message)

    def _tell_after(
        self, seconds: float, is_over: Callable[[], object], message: messages.ControlToRank
    ) -> bool:
        """Send a message to the ranks that still run after this time, unless it `is_over`."""
        if self._job.wait_quietly(is_over, seconds):
            return True
        self._tell(message)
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
            self._await_agents(give_up)

    def _await_agents(self, give_up: Callable[[], bool]) -> None:
        """Wait until all agents have dealt with the requests and the output so far."""
        job = self._job
        job.flushes_asked += 1
        job.session.request(requests.FlushOutput(job.flushes_asked))
        job.wait_quietly(lambda: job.flushes_done == job.flushes_asked or give_up())

    def _await_cell(self, writers: list[int], give_up: Callable[[], bool]) -> None:
        """A notebook is told where each rank's output ends, unless the rank's host is lost."""
        job = self._job
        output = job.session.output
        job.wait_quietly(lambda: output.has_all_of(writers) or job.is_disrupted or give_up())
        if lost := [link.rank for link in self._links if link.is_lost]:
            job.wait_quietly(lambda: output.has_all_of(writers + lost), _STUCK_AFTER)
        output.flush()
