"""Defines the exceptions that users catch, and those with which oarlock refuses to start a job.

The public ones set `__module__`, so that a traceback shows the name under which a user imports
them, such as `oarlock.PeerLost`.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeVar

    _Usage = TypeVar("_Usage", bound="UsageError")

_UNSHOWN_PACKAGES = "oarlock", "IPython", "concurrent", "contextlib"


class Error(Exception):
    """The base of oarlock's own errors."""

    __module__ = "oarlock"


class CollectiveMismatch(Error):
    """The ranks disagree on the operation, shape, dtype or root."""

    __module__ = "oarlock"


class PeerLost(Error):
    """A rank that this call needs has failed or exited."""

    __module__ = "oarlock"


class CollectiveTimeout(Error, TimeoutError):
    """A rank that this call needs is alive but did not arrive in time."""

    __module__ = "oarlock"
    _absent: tuple[int, ...] = ()  # the ranks that did not arrive, if they are known


class RankFailed(Error):
    """A spawned job failed. The rank's own exception is the `__cause__`, if it could be rebuilt."""

    __module__ = "oarlock"
    rank: int | None = None  # None if no single rank is at fault
    exit_code: int = 1
    job: "Any" = None  # This is the Job that has failed. A pickled copy of the error has None.

    def __reduce__(self) -> "tuple[Any, ...]":
        """Leave the job behind, since it means nothing in another process."""
        attributes = {name: value for name, value in vars(self).items() if name != "job"}
        return type(self), self.args, attributes

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines: the user's own frames, and the report with the rank's."""
        import traceback

        frames = [
            (frame, line)
            for frame, line in traceback.walk_tb(self.__traceback__)
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in _UNSHOWN_PACKAGES
            and "run_cell_magic" not in frame.f_code.co_names
        ]
        calls = "".join(traceback.StackSummary.extract(iter(frames)).format())
        return f"{calls}{type(self).__name__}: {self}".splitlines()


class JobTimeout(RankFailed, TimeoutError):
    """A spawned job passed its `timeout`, `stall_timeout` or `exit_timeout`."""

    __module__ = "oarlock"


class UsageError(Exception):
    """A job cannot start as it was asked for. Code raises one of the two subclasses.

    The parts are kept apart so that each caller can present them in its own way, without reading
    the message as data:

    - `problem` says what is wrong, and `fix` says what to do about it. The fix may be empty.
    - `option` names the option at fault without its leading dashes, such as "nprocs" or
      "node-rank", whether a flag or a variable gave it. It is empty if no option is at fault.
    - `flags` are the job's flags that the message spells out, such as ("-n", "--device").
      `spawn()` tells its caller which keyword stands for each of them.

    `type(error)(*error.args)` rebuilds an error, so `args` is all that another process needs.
    """

    def __init__(
        self, problem: str, fix: str = "", option: str = "", flags: tuple[str, ...] = ()
    ) -> None:
        super().__init__(problem, fix, option, flags)
        self.problem = problem
        self.fix = fix
        self.option = option
        self.flags = flags

    def __str__(self) -> str:
        if self.fix:
            return f"{self.problem}; {self.fix}"
        return self.problem

    def within(self: "_Usage", context: str) -> "_Usage":
        """Return this error with `context` before it, such as the file and line of a bad value."""
        return type(self)(f"{context}: {self.problem}", self.fix, self.option, self.flags)


class SettingError(UsageError, ValueError):
    """A flag, a variable or a file that the user gave is wrong."""


class MachineError(UsageError, Error, RuntimeError):
    """The settings are sound, but this machine lacks something that they need."""
