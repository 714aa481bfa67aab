"""Parses command lines with Click, and gives commands the job's options from `oarlock.env`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import click

from oarlock.env import mpirun
from oarlock.env.options import Option
from oarlock.env.settings import FLAGS, full_name
from oarlock.errors import SettingError

# These are the flags that the user gave, each as its name in FLAGS and its text.
Flags = list[tuple[str, str]]

# These are the headings of `oarlock launch --help`, with the flags under each.
HELP_SECTIONS = {
    "Common options": "--nprocs --hosts --max-restarts --preload --detach --log-dir --env --module",
    "Devices and frameworks": (
        "--device --devices --share-devices --numa-binding "
        "--replace-gloo --mpi --server-num --master-port"
    ),
    "Output and records": "--show-ranks --job-id --no-record --record-size",
    "Hangs and slow ranks": "--warn-after --collective-timeout --trace --no-watch",
    "Time limits": "--timeout --stall-timeout --exit-timeout --grace",
    "Several hosts": "--hostfile --ssh --nnodes --master --node-rank --interface --join-timeout",
}


def run(command: click.Command, name: str, args: Sequence[str], obj: object = None) -> Any:
    """Return what the command returns, or None if it has only been asked for help.

    A mistake in `args` raises SettingError, so that it is shown as any other mistake is.
    """
    settings: dict[str, Any] = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
    try:
        with command.make_context(name, list(args), obj=obj, **settings) as context:
            try:
                return command.invoke(context)
            finally:
                name = f"{name} {context.invoked_subcommand or ''}".strip()
    except click.exceptions.Exit:
        return None
    except click.UsageError as error:
        problem, _, guesses = error.format_message().partition("Did you mean")
        problem = problem[0].lower() + problem[1:].rstrip(". (")
        if guesses:
            raise SettingError(problem, f"did you mean{guesses.rstrip(')')}") from None
        raise SettingError(problem, f"see {name} --help") from None


def complete_path(context: click.Context, parameter: click.Parameter, begun: str) -> list[Any]:
    """Have the shell offer the names of files."""
    from click.shell_completion import CompletionItem

    return [CompletionItem(begun, type="file")]


class JobCommand(click.Command):
    """A command that also takes the options of a job. Its function gets them as `flags`.

    If it has an option of its own with the same flag, that one wins. Its help has the headings and
    flags of `sections`, and begins with those of its own options that are not among them.
    """

    allow_interspersed_args = False  # Everything after the script goes to the script.

    def __init__(self, *args: Any, sections: Mapping[str, str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings["token_normalize_func"] = full_name
        self._sections = sections

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        own = super().get_params(ctx)
        taken = {flag for parameter in own for flag in parameter.opts}
        return own + [each for each in _job_parameters() if taken.isdisjoint(each.opts)]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = self._options_by_flag(ctx)

        def takes_value(flag: str) -> bool | None:
            if flag.startswith("--"):
                flag = f"--{full_name(flag[2:])}"
            if flag not in options:
                return None
            return not options[flag].is_flag

        if not ctx.resilient_parsing:  # That is set while the shell completes a word.
            args = mpirun.translate(args, takes_value)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        flags: Flags = []
        for name in list(ctx.params):  # They are in the order in which they were typed.
            if name in _JOB_OPTIONS:
                flags += _as_flags(_JOB_OPTIONS[name], ctx.params.pop(name))
        ctx.params["flags"] = flags
        return super().invoke(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = self._options_by_flag(ctx)
        listed = " ".join(self._sections.values()).split()
        own = [each.opts[-1] for each in self.params if each.opts[-1] not in listed]
        for heading, flags in self._sections.items():
            shown = [options[flag] for flag in [*own, *flags.split()] if flag in options]
            own = []
            with formatter.section(heading):
                formatter.write_dl([row for each in shown if (row := each.get_help_record(ctx))])

    def _options_by_flag(self, ctx: click.Context) -> dict[str, click.Option]:
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        return {flag: option for option in options for flag in option.opts}


# Click needs an identifier for each option, and a name such as `-np` is none.
_JOB_OPTIONS = {f"job_option_{number}": option for number, option in enumerate(FLAGS.values())}


@functools.cache
def _job_parameters() -> list[click.Option]:
    """Values stay text here, because `oarlock.env` parses flags and variables in the same way."""
    parameters = []
    for identifier, option in _JOB_OPTIONS.items():
        details: dict[str, Any] = {"metavar": option.metavar, "multiple": option.repeatable}
        if option.metavar is None:
            details = {"is_flag": True}
        elif option.metavar in ("FILE", "DIR"):
            details["shell_complete"] = complete_path
        names = [name for name in (option.short, option.flag, identifier) if name]
        parameters.append(click.Option(names, help=option.help, hidden=not option.help, **details))
    return parameters


def _as_flags(option: Option, given: Any) -> Flags:
    if given is None or given is False:
        return []
    if option.metavar is None:
        return [(option.name, "true")]
    if option.repeatable:
        return [(option.name, text) for text in given]
    return [(option.name, given)]  # As in the other launchers, the last of a repeated flag wins.
