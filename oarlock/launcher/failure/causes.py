"""Puts into words what happened to one rank, and chooses the job's exit code for that."""

import re
import signal
from typing import NamedTuple

from oarlock.launcher.failure import stacks
from oarlock.launcher.failure.evidence import Evidence
from oarlock.rendezvous.store.messages import Waiting

# faulthandler names the signal in its first line, as in "Fatal Python error: Bus error".
_CRASH_SIGNALS = {
    "error: Segmentation": signal.SIGSEGV,
    "error: Bus": signal.SIGBUS,
    "error: Illegal": signal.SIGILL,
    "error: Floating": signal.SIGFPE,
}
_FAILED_IMPORT = r"(ImportError|ModuleNotFoundError|PackageNotFoundError)\b|No module named"
OOM_KILL = "the kernel counted an out-of-memory kill"


class Cause(NamedTuple):
    kind: str
    description: str  # This completes the sentence "rank N ...".
    exit_code: int
    detail: str = ""


def how_it_left(rank: Evidence) -> str:
    """Complete the sentence "rank N ...", for the error that the rank's peers raise."""
    if rank.raised or rank.exit_call or rank.crash or rank.abort_code or rank.returncode:
        return describe(rank, None).description
    if rank.returncode is None:
        return "has exited"
    return "exited with code 0"


def describe(rank: Evidence, collective_error: Waiting | None) -> Cause:
    """Say what a culprit did. `collective_error` is the one that a victim has had, if any."""
    # If oarlock itself ended the process, its return code says nothing about the cause.
    returncode = rank.returncode
    if rank.signalled or rank.killed_for_lingering:
        returncode = None
    code = _as_exit_code(returncode)
    traceback = ""
    if rank.raised:
        traceback = rank.raised.traceback

    if rank.quit_debugger:
        return Cause("debugger", "quit the debugger", 1)
    if collective_error and collective_error.state == "mismatch" and rank.is_effect:
        description = "made a different collective call than the others"
        return Cause("mismatch", description, code, traceback)
    if rank.exit_call and not rank.crash:
        description = f"called exit({rank.exit_call.code})"
        if rank.exit_call.place:
            description += f" at {rank.exit_call.place}"
        if rank.raised:
            description += f" while handling {rank.raised.headline}"
        if not returncode:
            code = rank.exit_call.code
        return Cause("exit", description, code, traceback)
    if rank.raised:
        return Cause("exception", f"raised {rank.raised.headline}", code, traceback)
    if rank.abort_code is not None and not rank.crash:
        description = f"called MPI_Abort with code {rank.abort_code}"
        return Cause("exit", description, rank.abort_code % 256 or 1)
    if returncode is not None and returncode < 0:
        return _killed_by(-returncode, rank, code)
    if rank.crash:
        number = _crash_signal(rank.crash)
        if not returncode:
            code = 128 + number
        return _killed_by(number, rank, code)
    if returncode:
        return _exited_with(returncode, rank)
    if collective_error and collective_error.state == "timeout":
        return Cause("timeout", "kept the others waiting until they timed out", 1)
    if returncode == 0 and rank.mpi == "active":
        return Cause("early-exit", "exited with code 0 without calling MPI_Finalize", 1)
    if returncode == 0:
        return Cause("early-exit", "exited with code 0 while others still needed it", 1)
    return Cause("early-exit", "left the group while others still needed it", 1)


def was_killed_for_memory(rank: Evidence) -> bool:
    return describe(rank, None).kind == "out-of-memory"


def which_python(rank: Evidence) -> str:
    """Say which Python a rank ran on, if it has failed to import a module. Otherwise return ''."""
    errors = rank.stderr[-3:]
    if rank.raised:
        errors = [rank.raised.summary, rank.raised.origin]
    if rank.python and any(re.search(_FAILED_IMPORT, error) for error in errors):
        return f"It ran on {rank.python}.\n{rank.python_advice}".rstrip()
    return ""


def _as_exit_code(returncode: int | None) -> int:
    """Return the code that a shell would report, or 1 where the process gave no error code."""
    if not returncode:
        return 1
    if returncode < 0:
        return 128 - returncode
    return returncode


def _exited_with(code: int, rank: Evidence) -> Cause:
    # A wrapper turns its child's fatal signal N into the exit code 128 + N.
    number = code - 128
    if number == signal.SIGKILL and rank.out_of_memory:
        return _killed_by(number, rank, code)
    description = f"exited with code {code}"
    if number in signal.valid_signals():
        description += f", which is how a shell reports {_signal_name(number)}"
    return Cause("exit", description, code)


def _killed_by(number: int, rank: Evidence, code: int) -> Cause:
    if number == signal.SIGKILL and rank.out_of_memory:
        return Cause("out-of-memory", f"was killed by SIGKILL, and {OOM_KILL}", code)
    description = f"was killed by {_signal_name(number)}"
    frames = stacks.crash_site(rank.crash)
    if frames:
        detail = f"Python stack (most recent call last):\n{stacks.render(frames)}"
        return Cause(
            "signal", f"{description} at {frames[-1].file}:{frames[-1].line}", code, detail
        )
    if number == rank.forwarded_signal:
        description += ", which oarlock forwarded and it has no handler for"
        return Cause("forwarded-signal", description, code)
    if not rank.crash:
        description += ", which oarlock did not send"
    return Cause("signal", description, code)


def _crash_signal(dump: str) -> int:
    for words, number in _CRASH_SIGNALS.items():
        if words in dump:
            return number
    return signal.SIGABRT


def _signal_name(number: int) -> str:
    try:
        return f"{signal.Signals(number).name} ({signal.strsignal(number)})"
    except ValueError:
        return f"signal {number}"
