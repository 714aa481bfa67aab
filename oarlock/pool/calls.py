"""One call to a pool's ranks, from sending it until every rank is done with it.

A quick call that goes well is over on the caller's own thread. Any other is followed by a thread of
its own, where no interrupt can cut a step short. The user's thread then only waits, and passes
interrupts on.
"""

import _thread
import mmap
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from oarlock import interrupts, limits, linux
from oarlock.errors import Error
from oarlock.launcher.spawn import pickling
from oarlock.pool import failures, groups, messages, parcels
from oarlock.pool.job import Link, PoolJob, Reply
from oarlock.pool.parcels import Parcel

# All of these are in seconds.
_QUICK = 0.02
# When a rank has raised, the others may be just leaving a collective that has succeeded.
_FREE_AFTER_ERROR = 0.03
_INTERRUPT_AFTER_ERROR = 0.5  # Those that wait for nobody get a moment to finish by themselves.
_FREE_AFTER_INTERRUPT = 0.2  # Most ranks get their KeyboardInterrupt first.
_STUCK_AFTER = 1.0


class Interrupted(Error):
    """A call was stopped by an interrupt."""


class Call:
    """Once it `is_done`, it has either an `error` or `replies`, which are in the ranks' order."""

    def __init__(self, job: PoolJob, parcel: Parcel, ranks: Sequence[int]) -> None:
        self.parcel = parcel
        self.ranks = ranks
        self.is_done = False
        self.error: Exception | None = None
        self.replies: list[Reply] = []
        self.on_done: Callable[[Call], None] | None = None
        self._has_started = False
        self._job = job
        self._session = job.session
        self._interrupts: list[float] = []  # These are their times.
        self._links: list[Link] = []  # They have been sent the latest step of this call.

    def start(self, *, is_awaited: bool) -> None:
        """Call this with signals deferred."""
        self._has_started = True
        job = self._job
        needs_carriers = self.parcel.file and not self._session.is_local
        if job.is_ready and not job.is_out_of_step and not needs_carriers:
            self._send(self.parcel, self.ranks, {})
            if is_awaited and self._wait(self._has_settled, _QUICK) and self._is_simply_over():
                self._finish()
                return
        _thread.start_new_thread(self._follow, ())

    def interrupt(self) -> None:
        """The first time, stop the call. The second time, replace the ranks that have not."""
        self._interrupts.append(time.monotonic())
        _thread.start_new_thread(self._session.notify, ())

    def results(self) -> list[Any]:
        error, self.error = self.error, None  # Its traceback will hold this object.
        if error:
            try:
                raise error
            finally:
                del error
        return [reply.value(self.parcel.classes) for reply in self.replies]

    def wait(self, timeout: float | None = None, begin: Callable[[], None] | None = None) -> bool:
        """Wait on a thread of the user's. An interrupt stops the call, and is raised after that.

        `begin` starts the call, which leaves no moment for an interrupt between the two.
        """
        interrupt: BaseException | None = None
        is_pending = False
        while True:
            try:
                if begin and not self._has_started:
                    begin()
                if is_pending:
                    is_pending = False
                    self.interrupt()
                is_over = self._job.wait(lambda: self.is_done, timeout)
                break
            except BaseException as error:
                if not self._has_started or not interrupts.is_interrupt(error):
                    raise
                interrupt = interrupt or error
                is_pending = True
                timeout = None
        while is_over and not self.is_done:  # The job has ended, and the call is about to.
            time.sleep(0.001)
        if interrupt:
            raise interrupt
        return is_over

    def _wait(self, done: Callable[[], object], timeout: float | None = None) -> bool:
        return self._session.wait(done, timeout, prints=False)

    def _running(self) -> list[Link]:
        return [link for link in self._links if link.call >= 0 and not link.is_lost]

    def _has_trouble(self) -> bool:
        job = self._job
        return not job.is_ready or any(map(failures.is_out_of_step, job.replies))

    def _has_settled(self) -> bool:
        return not self._running() or self._has_trouble()

    def _is_simply_over(self) -> bool:
        replies = self._job.replies
        return len(replies) == len(self._links) and all(
            isinstance(reply.message, messages.Returned) and not reply.message.has_written
            for reply in replies
        )

    def _send(self, parcel: Parcel, ranks: Sequence[int], files: dict[int, str]) -> None:
        """`files` has the parcel's file by node, if it has one and the ranks are on other hosts."""
        job = self._job
        job.last_call += 1
        job.replies = []
        self._links = [job.links[rank] for rank in ranks]
        for link in self._links:
            link.call = job.last_call
            link.is_new = link.is_new and parcel is not self.parcel
            if parcel.file is None:
                link.connection.send(messages.Run(job.last_call, "", []), [parcel.data])
                continue
            assert link.ready
            file = files.get(link.ready.node) or linux.reopen(parcel.file.fileno(), os.getpid())
            link.connection.send(messages.Run(job.last_call, file, parcel.sizes))

    def _finish(self) -> None:
        if self.error is None:
            self.replies = self._in_order(self._job.replies)
        self._job.replies = []
        if self.parcel.file:
            # Freeing a large file takes long, and nobody need wait for that.
            _thread.start_new_thread(self.parcel.file.close, ())
        self.is_done = True

    def _in_order(self, replies: list[Reply]) -> list[Reply]:
        by_link = {reply.link: reply for reply in replies}
        return [by_link[link] for link in self._links]

    # The rest runs on the call's own thread.

    def _follow(self) -> None:
        carriers: list[Link] = []
        try:
            if not self._links:
                self._await_ranks()
                self._repair_groups()
                self._send(self.parcel, self.ranks, self._carry_to_hosts(carriers))
            self._await_replies()
        except Exception as error:
            self.error = limits.explain(error) or error.with_traceback(None)
        for link in carriers:
            link.connection.send(messages.Keep())
        self._finish()
        self._session.notify()
        if self.on_done:
            self.on_done(self)

    def _check(self) -> None:
        if self._session.ended:
            raise self._job.why_ended()
        if self._interrupts:
            raise Interrupted("the call was interrupted")

    def _await_ranks(self) -> None:
        self._wait(lambda: self._job.is_ready or self._interrupts)
        self._check()

    def _repair_groups(self) -> None:
        """All ranks drop their groups before any forms them, or it could meet a call of the old."""
        job = self._job
        if not job.is_out_of_step:
            return
        answers = self._run_everywhere(groups.disband, "was in a call that failed")
        # If some rank has not made PyTorch's group, or has destroyed it, the user will make it.
        defaults = [
            default for rank, (_, default) in enumerate(answers) if not job.links[rank].is_new
        ]
        if defaults and all(defaults):
            job.default_group = defaults[0]
        if any(has_groups for has_groups, _ in answers):
            self._run_everywhere(groups.form, job.default_group)
        job.default_group = None
        job.is_out_of_step = False

    def _run_everywhere(self, func: Callable[..., Any], *args: Any) -> list[Any]:
        parcel = parcels.Packer().pack(pickling.Call(func, args, {}))
        self._send(parcel, range(self._job.size), {})
        self._await_replies()
        return [reply.value([]) for reply in self._in_order(self._job.replies)]

    def _carry_to_hosts(self, carriers: list[Link]) -> dict[int, str]:
        """Have one rank on each host keep the parcel's file, and return their files by node."""
        if self.parcel.file is None or self._session.is_local:
            return {}
        links = [self._job.links[rank] for rank in self.ranks]
        by_node = {link.ready.node: link for link in links if link.ready}
        content = mmap.mmap(self.parcel.file.fileno(), 0, access=mmap.ACCESS_READ)
        for link in by_node.values():
            link.kept = None
            carriers.append(link)
            _thread.start_new_thread(link.connection.send, (messages.Keep(), [content]))
        self._wait(lambda: all(link.kept or link.is_lost for link in carriers))
        self._check()
        files = {}
        for node, link in by_node.items():
            if link.kept and link.kept.problem:
                raise Error(f"rank {link.rank} cannot take the arguments: {link.kept.problem}")
            if link.kept:
                files[node] = link.kept.file
        return files

    def _await_replies(self) -> None:
        """Return when all ranks have returned. Otherwise stop them, and raise."""
        job = self._job
        self._wait(lambda: self._has_settled() or self._interrupts)
        if self._interrupts or self._has_trouble():
            job.is_out_of_step = True
            self._stop_ranks()
        self._check()
        if error := failures.explain(job, self._links, self.parcel.classes):
            raise error

    def _stop_ranks(self) -> None:
        number = self._job.last_call
        if self._interrupts:
            self._tell_after(0, messages.Interrupt(number, True))
            self._tell_after(_FREE_AFTER_INTERRUPT, messages.Free(number, "was interrupted"))
        else:
            self._tell_after(_FREE_AFTER_ERROR, messages.Free(number, "was freed"))
            self._tell_after(_INTERRUPT_AFTER_ERROR, messages.Interrupt(number, False))
        self._wait(lambda: not self._running())

    def _tell_after(self, seconds: float, message: messages.ToRank) -> None:
        self._wait(lambda: not self._running(), seconds)
        for link in self._running():
            link.connection.send(message)
