"""The exceptions that users catch. They go by their public names, as in `oarlock.PeerLost`."""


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


class RankFailed(Error):
    """A spawned job failed. The rank's own exception is the `__cause__`, if it could be rebuilt."""

    __module__ = "oarlock"
    rank: int | None = None  # None where no one rank is at fault
    exit_code: int = 1


class JobTimeout(RankFailed, TimeoutError):
    """A spawned job passed its `timeout`, `stall_timeout` or `exit_timeout`."""

    __module__ = "oarlock"


class UsageError(Exception):
    """A job cannot start as it was asked for. Code raises one of the two subclasses.

    The parts are kept apart so that each caller can present them in its own way, without reading
    the message as data. `option` is the name of the job option at fault, such as "nprocs".
    """

    def __init__(self, problem: str, fix: str = "", option: str = "") -> None:
        super().__init__(problem, fix, option)
        self.problem = problem
        self.fix = fix
        self.option = option

    def __str__(self) -> str:
        if self.fix:
            return f"{self.problem}; {self.fix}"
        return self.problem


class SettingError(UsageError, ValueError):
    """A flag, a variable or a file that the user gave is wrong."""


class MachineError(UsageError, RuntimeError):
    """The settings are sound, but this machine lacks something that they need."""
