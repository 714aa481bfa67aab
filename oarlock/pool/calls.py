"""One call to a pool's ranks, from its start until every rank is done with it.

A quick call that goes well is over on the caller's own thread. Any other is followed by a thread of
its own, where no interrupt can cut a step short. The user's thread then only waits, and passes
interrupts on.
"""

import _thread
import contextlib
import mmap
import time
from collections.abc import Callable, Sequence
from typing import Any

from oarlock import interrupts, limits
from oarlock.errors import Error, RankFailed
from oarlock.launcher import requests
from oarlock.launcher.spawn import output, pickling
from oarlock.pool import failures, groups, messages, parcels
from oarlock.pool.job import PoolJob
from oarlock.pool.links import Link, Reply
from oarlock.pool.steps import Step

_QUICK = 0.02  # seconds


class Call:
    """`on_done` is called on the call's own thread, if it has had one."""

    def __init__(self, job: PoolJob, parcel: parcels.Parcel, ranks: Sequence[int]) -> None:
        self.is_done = False
        self.on_done: Callable[[Call], None] | None = None
        self.report = ""  # This is set if the call was submitted, and has failed.
        self._job = job
        self._parcel = parcel
        self._ranks = ranks
        self._has_started = False
        self._is_awaited = False
        self._interrupts: list[None] = []  # Unlike a count, a list may be added to by any thread.
        self._carriers: list[Link] = []  # These keep the parcel's file on other hosts.
        self._keep_number = -1
        self._replies: list[Reply] = []
        self._error: Exception | None = None

    def start(self, *, is_awaited: bool) -> None:
        """Call this with signals deferred."""
        job = self._job
        self._is_awaited = is_awaited
        output.hand_over_streams()
        job.session.output.begin()
        job.tell_of_unseen_failure()
        job.share_sources(self._parcel.sources)
        step = None
        needs_carriers = self._parcel.file and not job.session.is_local
        if not (job.is_disrupted or job.is_out_of_step or job.session.ended or needs_carriers):
            step = Step(job, self._ranks, self._interrupts)
            step.send(self._parcel, {})
            if is_awaited and step.is_over_within(_QUICK):
                self._replies = step.replies()
                self._finish()
                self._has_started = True
                return
        try:
            _thread.start_new_thread(self._follow, (step,))
        except RuntimeError:  # The machine allows no more threads.
            self.is_done = True
            if step:
                step.abandon()
            raise
        self._has_started = True

    def interrupt(self) -> None:
        """The first time, stop the call. The second time, replace the ranks that still run it."""
        self._interrupts.append(None)
        self._job.session.output.refuse_prompts()
        _thread.start_new_thread(self._job.session.notify, ())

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
                if self.is_done or not is_over:  # Otherwise the job has just ended.
                    break
                time.sleep(0.001)
            except BaseException as error:
                if not self._has_started or not interrupts.is_interrupt(error):
                    raise
                interrupt = interrupt or error
                is_pending = True
                timeout = None
        if interrupt:
            raise interrupt
        return is_over

    def take_results(self) -> list[Any]:
        """Once the call is done, return its results or raise its error, and keep neither."""
        replies, self._replies = self._replies, []
        try:
            if self._error:
                raise self._error
        finally:
            self._error = None  # The error's traceback holds this object.
        return [reply.value(self._parcel.classes) for reply in replies]

    def _finish(self) -> None:
        if self._parcel.file:
            # Freeing a large file takes long, and nobody need wait for that.
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(self._parcel.file.close, ())
        self.is_done = True

    # The rest runs on the call's own thread.

    def _follow(self, step: Step | None) -> None:
        job = self._job
        try:
            if step is None:
                self._await_ranks()
                self._repair_groups()
                step = Step(job, self._ranks, self._interrupts)
                step.send(self._parcel, self._carry_to_hosts())
            job.session.request(requests.SetBusy(True))
            step.follow()
            self._replies = step.replies()
        except Exception as error:
            self._error = limits.explain(error) or error.with_traceback(None)
            if isinstance(error, RankFailed) and not self._is_awaited:
                job.unseen_failure = self.report = str(error)
            if step:
                step.abandon()
        job.session.request(requests.SetBusy(False))
        for link in self._carriers:
            _thread.start_new_thread(link.control.send, (messages.Keep(self._keep_number),))
        self._finish()
        job.session.notify()
        if self.on_done:
            self.on_done(self)

    def _check(self) -> None:
        if self._job.session.ended:
            raise self._job.why_ended()
        if self._interrupts:
            raise failures.interrupted()

    def _await_ranks(self) -> None:
        """Wait for the replacements of any ranks that have been lost."""
        job = self._job
        while job.is_disrupted:
            job.await_restart(lambda: self._interrupts)
            job.wait_quietly(lambda: job.is_ready or self._interrupts)
            failures.announce_losses(job)
            self._check()
            job.was_disrupted = False
        self._check()

    def _repair_groups(self) -> None:
        """All ranks drop their groups before any forms them, or it could meet a call of the old."""
        job = self._job
        if not job.is_out_of_step:
            return
        job.is_out_of_step = False
        try:
            held = self._run_everywhere(groups.disband)
            if any(held):
                of_survivors = [held[rank] for rank, link in job.links.items() if not link.is_new]
                job.groups = job.groups or groups.in_common(of_survivors)
                self._run_everywhere(groups.form, job.groups, len(of_survivors) < job.size)
        except Exception as error:
            job.is_out_of_step = True
            if isinstance(error, RankFailed) and not job.is_disrupted:
                job.groups = None  # They cannot be made, and the pool must go on without them.
            raise
        job.groups = None

    def _run_everywhere(self, func: Callable[..., Any], *args: Any) -> list[Any]:
        step = Step(self._job, range(self._job.size), self._interrupts, is_repair=True)
        step.send(self._job.packer.pack(pickling.Call(func, args, {})), {})
        step.follow()
        return [reply.value([]) for reply in step.replies()]

    def _carry_to_hosts(self) -> dict[int, str]:
        """Have one rank on each host keep the parcel's file, and return their files by node."""
        job = self._job
        if self._parcel.file is None or job.session.is_local:
            return {}
        by_node = {job.links[rank].place.node: job.links[rank] for rank in self._ranks}
        self._carriers = list(by_node.values())
        number = self._keep_number = job.last_step = job.last_step + 1
        content = mmap.mmap(self._parcel.file.fileno(), 0, access=mmap.ACCESS_READ)
        for link in self._carriers:
            _thread.start_new_thread(link.control.send, (messages.Keep(number), [content]))

        def has_kept(link: Link) -> bool:
            return link.kept is not None and link.kept.number == number

        job.wait_quietly(
            lambda: all(map(has_kept, self._carriers)) or job.is_disrupted or self._interrupts
        )
        self._check()
        files = {}
        for node, link in by_node.items():
            failed = f"the arguments cannot be sent to {link.place.host}"
            if link.kept is None or link.kept.number != number:
                raise Error(f"{failed}, as a rank was lost meanwhile; try again")
            if link.kept.problem:
                raise Error(f"{failed}: {link.kept.problem}")
            files[node] = link.kept.file
        return files
