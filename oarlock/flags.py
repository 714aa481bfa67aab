"""Gives Typer commands the options that describe a job, from the tables in `oarlock.env`.

Typer learns a command's options from its function's signature. So the decorator here adds a
parameter to that signature for each option in the tables.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import typer
from typer.core import TyperCommand

from oarlock.env import mpirun
from oarlock.env.options import OPTIONS, Option
from oarlock.env.settings import FLAGS, full_name
from oarlock.errors import SettingError

Command = TypeVar("Command", bound=Callable[..., None])

# The launcher's options end at the script, so that everything after it goes to the script.
JOB_COMMAND = {"allow_interspersed_args": False, "token_normalize_func": full_name}

# This keeps the added parameters apart from a command's own, and makes `-np` a valid name.
_PREFIX = "job_"


class JobCommand(TyperCommand):
    """A command that also understands, or at least names, the flags of mpirun."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value: dict[str, bool] = {}
        for parameter in self.get_params(ctx):
            takes_value |= dict.fromkeys(parameter.opts, not getattr(parameter, "is_flag", False))

        def look_up(flag: str) -> bool | None:
            if flag.startswith("--"):
                flag = f"--{full_name(flag[2:])}"
            return takes_value.get(flag)

        try:
            args = mpirun.translate(args, look_up)
        except SettingError as error:
            ctx.fail(str(error))
        return super().parse_args(ctx, args)


def takes_job_options(unlisted: Collection[str] = ()) -> Callable[[Command], Command]:
    """Return a decorator that adds the job's options to a command, which gets them in **options.

    If the command has a parameter with the name of such an option, its own parameter wins. The
    command's help leaves out the options in `unlisted`, for which it has no use.
    """

    def add_options(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [
            parameter
            for parameter in signature.parameters.values()
            if parameter.kind != parameter.VAR_KEYWORD
        ]
        # oarlock's own options come first, so that --help shows them in their table's order.
        own_names = [option.name for option in OPTIONS]
        for name in dict.fromkeys([*own_names, *FLAGS]):
            if name not in signature.parameters:
                parameters.append(_parameter(FLAGS[name], listed=name not in unlisted))
        vars(command)["__signature__"] = signature.replace(parameters=parameters)
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return add_options


def given_flags(options: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each flag that the user gave, from a command's **options."""
    for parameter, given in options.items():
        if not given:
            continue
        option = FLAGS[parameter.removeprefix(_PREFIX).replace("_", "-")]
        if option.metavar is None:
            yield option.name, "true"
        elif option.repeatable:
            for text in given:
                yield option.name, text
        else:  # As in the other launchers, the last of a repeated flag wins.
            yield option.name, given[-1]


def _parameter(option: Option, listed: bool) -> inspect.Parameter:
    """Build the parameter through which Typer accepts an option.

    Values stay text here, because `oarlock.env` parses flags and variables in the same way.
    """
    annotation: object = list[str]
    default = None
    if option.metavar is None:
        annotation = bool
        default = False
    spellings = [option.flag]
    if option.short:
        spellings.insert(0, option.short)
    declaration = typer.Option(
        default,
        *spellings,
        metavar=option.metavar,
        help=option.help,
        hidden=not listed or not option.help,
        show_default=False,
    )
    return inspect.Parameter(
        _PREFIX + option.name.replace("-", "_"),
        inspect.Parameter.KEYWORD_ONLY,
        default=declaration,
        annotation=annotation,
    )
