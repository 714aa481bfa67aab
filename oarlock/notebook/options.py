"""Parses what follows `%pool` and `%%ranks`."""

import shlex
from typing import NamedTuple

import click

from oarlock.env import values
from oarlock.errors import SettingError
from oarlock.flags import HELP_SECTIONS, Flags, JobCommand, run
from oarlock.launcher.spawn.options import ABOUT_A_SCRIPT

_SECTIONS = HELP_SECTIONS | {
    "Common options": "--nprocs --hosts --max-restarts --preload --log-dir --env"
}


class PoolLine(NamedTuple):
    flags: Flags
    variable: str | None
    restart: bool
    close: bool


@click.command(cls=JobCommand, sections=_SECTIONS)
@click.argument("variable", required=False)
@click.option("--restart", is_flag=True, help="Start new ranks.")
@click.option("--close", is_flag=True, help="End the ranks.")
def _pool(flags: Flags, variable: str | None, restart: bool, close: bool) -> PoolLine:
    """Start the ranks that %%ranks runs cells on. Without options, show them.

    VARIABLE names a Pool of your own to use.
    """
    return PoolLine(flags, variable, restart, close)


def parse_pool_line(line: str) -> PoolLine | None:
    """Return None if the line has asked for help, which is then printed."""
    try:
        words = shlex.split(line, comments=True)
    except ValueError as error:
        raise SettingError(f"%pool: {str(error).lower()}") from None
    found: PoolLine | None = run(_pool, "%pool", words)
    if found is None:
        return None
    flags, variable, restart, close = found
    if sum(map(bool, [flags, variable, close])) > 1 or (restart and (close or variable)):
        raise SettingError(
            "%pool takes the launcher's options, or --close, or the name of a Pool",
            "give it only one of those",
        )
    for name, _ in flags:
        if name in ABOUT_A_SCRIPT:
            raise SettingError(f"--{name} is about a script, but a pool runs cells", "drop it")
    return found


def parse_ranks(line: str) -> list[int] | None:
    """Return None if the line names no ranks, which stands for all."""
    text = line.partition("#")[0].strip()
    if not text:
        return None
    try:
        return sorted(values.ranks(text.removeprefix("[").removesuffix("]")))
    except ValueError:
        raise SettingError(
            f"{text!r} is not a list of ranks",
            "write %%ranks 0,2 or %%ranks 0-3, and begin the code on the next line",
        ) from None
