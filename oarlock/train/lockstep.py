"""Lets the ranks save together, even after an interrupt has stopped each at a different line."""

import contextlib
import math
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from oarlock import interrupts
from oarlock.errors import CollectiveMismatch, CollectiveTimeout, Error, PeerLost
from oarlock.kernels import generations
from oarlock.kernels.group import Group
from oarlock.kernels.work_queue import script_has_failed
from oarlock.kernels.world import init

T = TypeVar("T")

PATIENCE = 5.0  # After an interrupt, the ranks wait this many seconds for one that is late.
_SIGNAL_LAG = 0.2  # A signal to the job reaches all of its hosts within this many seconds.
_TRIES = 4  # Each rank's own interrupt may spoil a try of the others.


class _OutOfStep(Exception):
    """The ranks could not meet. This keeps the group's error apart from any error of the work."""

    def __init__(self, error: Error) -> None:
        self.error = error


class _Report(NamedTuple):
    """How one rank has fared with a piece of work."""

    value: Any = None
    problem: str = ""  # This describes the error, if there was one.
    pickled_error: bytes = b""


def on_all_ranks(group: Group, work: Callable[[], T]) -> T:
    """Do the work and return its result. If it fails on any rank, raise that error on all."""
    try:
        return Meeting(group).do(work)
    except _OutOfStep as failure:
        error = failure.error
    raise error  # The launcher assigns blame by an error's chain, so _OutOfStep must not be in it.


class Meeting:
    """Has all ranks do pieces of work. If a piece fails on one rank, all raise its error."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def gather(self, value: Any) -> list[Any]:
        return [report.value for report in self._exchange(_Report(value))]

    def do(self, work: Callable[[], T]) -> T:
        try:
            result = work()
        except Exception as error:
            if interrupts.is_interrupt(error):
                raise
            self._exchange(_describe(error))
            raise
        for rank, report in zip(self.group.ranks, self._exchange(_Report()), strict=True):
            if report.problem:
                # With this cause, the launcher blames that rank and not this one.
                raise _rebuild(report) from PeerLost(f"rank {rank} has failed with the error below")
        return result

    def _exchange(self, own: _Report) -> list[_Report]:
        with _out_of_step_on_error():
            reports: list[_Report] = self.group.all_gather_object(own)
            if not all(isinstance(each, _Report) for each in reports):
                raise CollectiveMismatch("some ranks use a checkpoint, and others gather objects")
        interrupts.postpone()  # The other ranks now count on this one.
        return reports


def is_interrupted() -> bool:
    """Say whether the caller is a signal handler, or is dealing with the exception of one."""
    if script_has_failed() and _follows_interrupt(getattr(sys, "last_value", None)):
        return True  # The caller is an exit hook.
    return interrupts.is_in_handler() or _is_unwinding()


def meet(together: Callable[[Meeting], None], alone: Callable[[Error], None] | None) -> None:
    """Have all ranks call `together`, with signals deferred except while they wait for each other.

    If the groups are broken, they are dropped and formed anew, and `together` is called again. If
    the ranks still cannot meet, each raises the group's error. But a rank that has been interrupted
    calls `alone` with that error instead, if it can.
    """
    was_interrupted = is_interrupted()
    is_unwinding = _is_unwinding()
    with contextlib.ExitStack() as stack:
        if was_interrupted or sys.exc_info()[1] is not None:
            # This may be the script's last chance. Its own signal may still be on the way, if it
            # has so far seen only the effect of another rank's.
            stack.enter_context(interrupts.deferred)
            interrupts.postpone()
        if was_interrupted and generations.job_registry().directory.spans_hosts:
            time.sleep(_SIGNAL_LAG)  # A rank whose call failed before its signal would not save.
        patience = math.inf
        if is_unwinding and alone is not None:
            patience = PATIENCE
        # An interrupt may have left any group out of step. But a signal handler may return to a
        # call that is in progress, so there the groups are kept for as long as they work.
        error = _try_to_meet(together, is_unwinding, was_interrupted, patience)
        if error is None:
            return
        if alone is None or not was_interrupted:
            raise error
        alone(error)


def _try_to_meet(
    together: Callable[[Meeting], None], must_regroup: bool, was_interrupted: bool, patience: float
) -> Error | None:
    """Return None once `together` has succeeded, and otherwise the group's first error."""
    errors = []
    for _ in range(_TRIES):
        try:
            with interrupts.deferred:
                together(Meeting(_world(must_regroup, patience)))
            return None
        except _OutOfStep as failure:
            errors.append(failure.error)
        if isinstance(errors[-1], CollectiveTimeout) or generations.has_lost_a_rank():
            break
        if isinstance(errors[-1], CollectiveMismatch) and not was_interrupted:
            # An earlier interrupt may have left a call behind on another rank. But this may also be
            # a mistake in the script, and then that rank will never come.
            patience = PATIENCE
        must_regroup = True
    return errors[0]


def _world(must_regroup: bool, patience: float) -> Group:
    """Only this wait is limited by `patience`, since the work that follows may take any time."""
    with _out_of_step_on_error():
        if must_regroup:
            generations.drop_groups("has stopped to save a checkpoint")
            with generations.limited_timeout(patience):
                generations.form_groups()
        return init()


def _is_unwinding() -> bool:
    """Say whether the caller is dealing with an interrupt, or with an error that followed one."""
    return _follows_interrupt(sys.exc_info()[1])


def _follows_interrupt(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, KeyboardInterrupt) or interrupts.came_from_handler(error):
            return True
        error = error.__context__
    return False


@contextlib.contextmanager
def _out_of_step_on_error() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise _OutOfStep(error) from None


def _describe(error: Exception) -> _Report:
    pickled = b""
    with contextlib.suppress(Exception):  # The other ranks then get the description alone.
        pickled = pickle.dumps(error)
    return _Report(problem=f"{type(error).__name__}: {error}", pickled_error=pickled)


def _rebuild(report: _Report) -> Exception:
    try:
        error: Exception = pickle.loads(report.pickled_error)
    except Exception:
        return Error(report.problem)
    return error
