"""Records where a setting came from, so that a message can quote what the user typed."""

import shlex
from typing import Literal, NamedTuple

from oarlock.errors import SettingError


class Source(NamedTuple):
    """The flag or variable that gave a setting its value.

    `str(source)` is for people: `-n 4`, `--standalone` or `OARLOCK_NPROCS=4`. One value has many
    spellings, so code must decide by the setting's value and by `kind`, never by that text.
    """

    kind: Literal["flag", "variable"]
    name: str  # such as "-n", "--nnodes" or "OARLOCK_NPROCS"
    text: str | None  # what the user gave; None for a flag that takes no value
    option: str = ""  # the option that the flag or variable belongs to, such as "nprocs"

    def __str__(self) -> str:
        if self.text is None:
            return self.name
        if self.kind == "flag":
            return f"{self.name} {shlex.quote(self.text)}"
        return f"{self.name}={shlex.quote(self.text)}"

    @property
    def flags(self) -> tuple[str, ...]:
        """The flags that a message spells out by quoting this source, for `UsageError.flags`."""
        if self.kind == "flag":
            return (self.name,)
        return ()

    def error(self, problem: str, fix: str = "", flags: tuple[str, ...] = ()) -> SettingError:
        """Build the error 'SOURCE: PROBLEM; FIX'. `flags` are those that the last two name."""
        return SettingError(f"{self}: {problem}", fix, self.option, self.flags + flags)

    def conflict(self, other: "Source", fix: str) -> SettingError:
        """Build the error for two sources that cannot both be obeyed."""
        problem = f"{self} disagrees with {other}"
        return SettingError(problem, fix, self.option, self.flags + other.flags)
