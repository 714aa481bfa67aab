"""Parses what follows `%pool` and `%%ranks`."""

import shlex
from typing import Annotated, Any, NamedTuple

import typer

from oarlock.env import values
from oarlock.errors import SettingError
from oarlock.flags import JOB_COMMAND, given_flags, takes_job_options

_ABOUT_A_SCRIPT = "module", "no-python", "run-path"

_app = typer.Typer(add_completion=False, rich_markup_mode=None)


class PoolLine(NamedTuple):
    flags: list[tuple[str, str]]
    variable: str | None
    restart: bool
    close: bool


@_app.command(context_settings=JOB_COMMAND | {"help_option_names": ["-h", "--help"]})
@takes_job_options(unlisted=_ABOUT_A_SCRIPT)
def _pool(
    context: typer.Context,
    variable: Annotated[str | None, typer.Argument(help="A Pool of your own to use.")] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Start new ranks.")] = False,
    close: Annotated[bool, typer.Option("--close", help="End the ranks.")] = False,
    **options: Any,
) -> None:
    """Start the ranks that %%ranks runs cells on. Without options, show them."""
    context.obj.append(PoolLine(list(given_flags(options)), variable, restart, close))


def parse_pool_line(line: str) -> PoolLine | None:
    """Return None if the line has asked for help, which is then printed."""
    found: list[PoolLine] = []
    try:
        words = shlex.split(line, comments=True)
    except ValueError as error:
        raise SettingError(f"%pool: {str(error).lower()}") from None
    try:
        typer.main.get_command(_app).main(words, "%pool", standalone_mode=False, obj=found)
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer does not export the class of its errors.
            raise
        raise SettingError(error.format_message().rstrip("."), "see %pool --help") from None
    if not found:
        return None
    flags, variable, restart, close = found[0]
    if sum(map(bool, [flags, variable, close])) > 1 or (restart and (close or variable)):
        raise SettingError(
            "%pool takes the launcher's options, or --close, or the name of a Pool",
            "give it only one of those",
        )
    for name, _ in flags:
        if name in _ABOUT_A_SCRIPT:
            raise SettingError(f"--{name} is about a script, but a pool runs cells", "drop it")
    return found[0]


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
