"""Runs one call on a pool's rank, and makes the reply."""

import contextlib
import io
import os
import pickle
import sys
import traceback
from typing import Any

import oarlock
from oarlock import interrupts, limits, linux
from oarlock.errors import CollectiveMismatch, CollectiveTimeout, PeerLost
from oarlock.kernels.cancellation import GroupDropped
from oarlock.launcher.failure.raised import Raised
from oarlock.launcher.notebook import rank as notebook
from oarlock.launcher.spawn import pickling, worker
from oarlock.pool import groups, messages, parcels, unpacking, variables
from oarlock.pool.interruption import Interrupter
from oarlock.text import shortened

_PACKAGE = os.path.join(os.path.dirname(oarlock.__file__), "")
_LONGEST_TEXT = 100_000  # A traceback is cut to about so many characters, as a script's is.


class Runner:
    """`run` is for the main thread. Another thread may stop it, with the `interrupter`."""

    def __init__(self) -> None:
        self.interrupter = Interrupter()
        self._pid = os.getpid()
        self._unpacker = unpacking.Unpacker()
        self._writes = linux.WriteCounter()

    def run(self, run: messages.Run, frames: list[Any]) -> tuple[messages.CallsToCaller, list[Any]]:
        """Return the reply and its frames. Only an exit that is meant is let through."""
        written = self._writes.read()
        try:
            frames = self._pickle_result(*self._call(run, frames))
        except BaseException as error:
            if isinstance(error, SystemExit) and not self._is_mistake(error):
                raise
            failed, frames = self._describe_failure(error)
            return failed._replace(has_written=self._end_output(run.number, written)), frames
        return messages.Returned(self._end_output(run.number, written)), frames

    def _is_mistake(self, error: SystemExit) -> bool:
        """argparse exits on a bad flag, for instance. But a handler of SIGTERM means its exit."""
        return os.getpid() == self._pid and not interrupts.came_from_handler(error)

    def _call(self, run: messages.Run, frames: list[Any]) -> tuple[Any, str]:
        """Return the result, and the name under which the user knows it."""
        try:
            with self.interrupter.allowed(run.number):
                if run.file:
                    frames = parcels.read_file(run.file, run.sizes)
                call = self._unpacker.unpack(frames)
                result = worker.run_call(call)
        finally:
            if os.getpid() != self._pid:
                _end_forked_child()
            self._unpacker.keep_assignments()
        if call.func is variables.pull:
            return result, call.args[0]
        return result, "result"

    def _pickle_result(self, result: Any, name: str) -> list[Any]:
        if type(result) in parcels.SCALARS:
            return [pickle.dumps(result)]
        originals = self._unpacker.originals
        stream = io.BytesIO()
        buffers = parcels.Buffers()
        try:
            pickling.send_back(result, stream, originals, buffers)
        except Exception as error:
            cause: Exception = error
            if limit := limits.explain(error):
                cause = limit.within("the result cannot be sent back")
            elif message := pickling.explain_result(result, originals, name):
                cause = TypeError(message)
            raise variables.Unavailable from cause
        return [stream.getbuffer(), *buffers]

    def _describe_failure(self, error: BaseException) -> tuple[messages.Failed, list[bytes]]:
        is_unavailable = isinstance(error, variables.Unavailable)
        if is_unavailable:
            error = error.__cause__ or error
        raised = _describe(error)
        first = _chain(error)[-1]
        was_freed = self.interrupter.was_freed and _may_come_from_freeing(first)
        kind: messages.FailureKind
        if is_unavailable:
            kind = "result"
        elif raised.is_effect or was_freed:
            kind = "victim"
        elif isinstance(first, KeyboardInterrupt) and self.interrupter.was_interrupted:
            kind = "stopped"
        else:
            kind = "own"
        text = ""
        pickles: list[bytes] = []
        with contextlib.suppress(Exception):  # The traceback has the exception's text anyway.
            text, pickles = pickling.describe_error(error, self._unpacker.originals)
        # An exception is often in a cycle, and its frames may hold all the memory of a GPU.
        for each in _chain(error):
            traceback.clear_frames(each.__traceback__)
        failed = messages.Failed(False, raised, text, kind, groups.make_again(), _at_fault(first))
        return failed, pickles

    def _end_output(self, number: int, written_before: int | None) -> bool:
        """Return whether the call may have printed anything, be it in Python, in C or in a child.

        Only then does the caller wait for output, which takes longer than a whole quiet call does.
        """
        flush_streams()
        has_written = written_before is None or self._writes.read() != written_before
        if has_written:
            notebook.end_call(number)
        return has_written


def flush_streams() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):  # It is whatever the user has put there.
            stream.flush()


def _end_forked_child() -> None:
    """A child that a call has forked ends with the call, as it would with a spawned function."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        return
    if error:
        traceback.print_exc()
    sys.exit(int(error is not None))


def _chain(error: BaseException) -> list[BaseException]:
    """Return an exception, the one that has led to it, and so on."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) is not None:
        if any(earlier is each for each in chain):
            break
        chain.append(earlier)
    return chain


def _at_fault(error: BaseException) -> list[int]:
    if not isinstance(error, CollectiveMismatch | CollectiveTimeout):
        return []
    from oarlock.rendezvous.store.wait import Wait

    if Wait.last_error is None:
        return []
    return list(Wait.last_error.ranks)


def _may_come_from_freeing(error: BaseException) -> bool:
    """PyTorch has no class for a connection that was shut down, and many wordings."""
    if isinstance(error, GroupDropped | PeerLost):
        return True
    if type(error).__module__.startswith("torch.distributed"):
        return True
    return any(word in _summarise(error) for word in ("gloo", "NCCL", "GroupDropped"))


def _describe(error: BaseException) -> Raised:
    """Describe an exception as Python would, without the frames that lead to the user's code."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    fields = _summarise(error), _summarise(_chain(error)[-1]), text
    summary, origin, text = (shortened(field, _LONGEST_TEXT) for field in fields)
    return Raised(summary, origin, text, printed=False)


def _summarise(error: BaseException) -> str:
    """Return "Type: message". A SyntaxError has its place in the lines before that."""
    lines = traceback.format_exception_only(error)
    return next(line for line in lines if not line.startswith(" ")).strip()
