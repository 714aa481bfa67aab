"""Gives Typer commands the options that describe a job, from the tables in oarlock.env."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import typer

from oarlock.env.options import OPTIONS, Option
from oarlock.env.settings import FLAGS, full_name

Command = TypeVar("Command", bound=Callable[..., None])

# Options end at the script, so that it gets all of its own.
JOB_COMMAND = {"allow_interspersed_args": False, "token_normalize_func": full_name}

_PREFIX = "job_"


def takes_job_options(unlisted: Collection[str] = ()) -> Callable[[Command], Command]:
    """They arrive in the command's **options. One of its own replaces a flag of the same name.

    Its help leaves out the `unlisted`, for which it has no use.
    """

    def add(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        added = [
            _parameter(FLAGS[name], listed=name not in unlisted)
            for name in dict.fromkeys([*(option.name for option in OPTIONS), *FLAGS])
            if name not in signature.parameters
        ]
        vars(command)["__signature__"] = signature.replace(parameters=own + added)
        command.__annotations__ = {p.name: p.annotation for p in own + added}
        return command

    return add


def given_flags(options: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for parameter, given in options.items():
        option = FLAGS[parameter.removeprefix(_PREFIX).replace("_", "-")]
        if given is True:
            yield option.name, "true"
        elif given:  # as in the other launchers, the last of a repeated flag wins
            yield from (
                (option.name, text) for text in (given if option.repeatable else given[-1:])
            )


def _parameter(option: Option, listed: bool) -> inspect.Parameter:
    # Values stay text here: oarlock.env parses them, the same way for flags and variables.
    info = typer.Option(
        None if option.metavar else False,
        *filter(None, (option.short, option.flag)),
        metavar=option.metavar,
        help=option.help,
        hidden=not (listed and option.help),
        show_default=False,
    )
    return inspect.Parameter(
        _PREFIX + option.name.replace("-", "_"),
        inspect.Parameter.KEYWORD_ONLY,
        default=info,
        annotation=list[str] if option.metavar else bool,
    )
