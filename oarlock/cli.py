"""Defines the commands of `oarlock`. Each one calls a function, prints, and returns its exit code.

Every job waits for this module's imports, so a command imports what only it needs when it runs.
The docstring of a command is its text in --help.
"""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import click

import oarlock
from oarlock.env.values import MAX_RANKS
from oarlock.errors import SettingError
from oarlock.flags import HELP_SECTIONS, Flags, JobCommand, complete_path, run
from oarlock.launcher.keeper import Keeper
from oarlock.text import printable

_COMPLETE = "_OARLOCK_COMPLETE"  # The shell sets this variable when the user presses Tab.
_GPU_COUNT = click.IntRange(0, MAX_RANKS)


def main(args: Sequence[str], keeper: Keeper | None = None) -> int:
    """Run a command line and return its exit code. The user's mistakes raise UsageError."""
    if instruction := os.environ.get(_COMPLETE):
        return _complete(instruction)
    return int(run(root, "oarlock", args, keeper) or 0)


def _complete(instruction: str) -> int:
    from click.shell_completion import shell_complete

    return shell_complete(root, {}, "oarlock", _COMPLETE, instruction)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # Click would sort them, but the most used come first.


@click.group(cls=_Commands, invoke_without_command=True, subcommand_metavar="COMMAND [ARGS]...")
@click.version_option(oarlock.__version__, message="%(prog)s %(version)s")
@click.option(
    "--completion",
    type=click.Choice(["bash", "zsh", "fish"]),
    metavar="SHELL",
    help="Print a script for Tab completion in bash, zsh or fish.",
)
@click.pass_context
def root(context: click.Context, completion: str | None) -> int:
    """Start, watch and connect the processes of a multi-process job."""
    if completion:
        return _complete(f"{completion}_source")
    if not context.invoked_subcommand:
        print(context.get_help(), file=sys.stderr)
        return 2
    return 0


_script = click.argument(
    "words", metavar="SCRIPT [ARGS]...", nargs=-1, shell_complete=complete_path
)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _job(required: bool, with_ended: bool) -> Callable[[Any], Any]:
    """Return the decorator of a JOB argument, for which Tab offers the ids."""

    def complete(context: click.Context, parameter: click.Parameter, begun: str) -> list[str]:
        from oarlock.launcher.jobs import completion

        return [name for name in completion.job_names(with_ended) if name.startswith(begun)]

    return click.argument("job", required=required, shell_complete=complete)


@root.command(cls=JobCommand, sections=HELP_SECTIONS)
@_script
@click.option("--detach", is_flag=True, help="Run in the background, and print the job's id.")
@click.pass_obj
def launch(keeper: Keeper | None, flags: Flags, words: Sequence[str], detach: bool) -> int:
    """Run a script, a module or a program on several ranks.

    Whatever follows the script reaches it untouched. The options of torchrun,
    paddle.distributed.launch and mpirun work too. Write a TIME as 90s or 5m.
    """
    keeper = keeper or Keeper()  # `__main__` has usually started one already.
    if detach:
        keeper.close()  # It belongs to this terminal's session.
        return _launch_detached(flags, words)
    # Nothing is buffered, and shutting down the interpreter would take 10 ms.
    os._exit(keeper.run(flags, words))


def _launch_detached(flags: Flags, words: Sequence[str]) -> int:
    from oarlock.launcher import detach

    job_id, code = detach.start(flags, words)
    if job_id is not None and sys.stdout.isatty():
        print(printable(job_id))
    elif job_id is not None:  # A script gets the very id, to give it to the next command.
        print(job_id)
    return code


@root.command()
@click.option("-a", "--all", "with_ended", is_flag=True, help="List ended jobs too, a line each.")
@click.option("--watch", is_flag=True, help="Refresh every second until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, a line for each refresh.")
def ps(with_ended: bool, watch: bool, as_json: bool) -> None:
    """List your running jobs and what each rank is doing."""
    from oarlock.views import ps as ps_view

    ps_view.show(watch=watch, as_json=as_json, with_ended=with_ended)


@root.command()
@_job(required=False, with_ended=True)
@click.option("--rank", metavar="RANKS", help="Only these ranks, such as 3 or 0,4-7, or server s0.")
@click.option("--tail", type=click.IntRange(min=0), metavar="N", help="Only the last N lines.")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends, or until Ctrl-C.")
@click.option("-t", "--timestamps", is_flag=True, help="Put its time before each line.")
def logs(
    job: str | None, rank: str | None, tail: int | None, follow: bool, timestamps: bool
) -> None:
    """Print the output of a running or ended job.

    JOB is its id, its record or its launcher's pid. Default: the latest job.
    """
    from oarlock.records import jobs
    from oarlock.views import logs as logs_view

    ranks = logs_view.parse_ranks(rank)
    logs_view.show(jobs.find(job), ranks=ranks, tail=tail, follow=follow, timestamps=timestamps)


@root.command()
@_job(required=False, with_ended=True)
@_json
@click.option(
    "--html", metavar="FILE", shell_complete=complete_path, help="Write a web page with plots."
)
def report(job: str | None, as_json: bool, html: str | None) -> None:
    """Say how a job has fared, why, and what its ranks have used.

    JOB is its id, its record or its launcher's pid. Default: the latest job.
    """
    from oarlock.records import jobs
    from oarlock.views import report as report_view
    from oarlock.views import report_page

    if as_json and html is not None:
        raise SettingError("--json and --html are different formats", "give only one")
    found = report_view.Report(jobs.find(job))
    if html is not None:
        report_page.write(found, html)
    elif as_json:
        report_view.show_json(found)
    else:
        report_view.show_text(found)


@root.command()
@_job(required=False, with_ended=False)
def stacks(job: str | None) -> None:
    """Show the Python stacks of a running job's ranks.

    Equal stacks are merged, and the odd one out comes first. If several jobs are running, give JOB:
    an id or a launcher's pid.
    """
    from oarlock.launcher.jobs import registry

    sys.stdout.buffer.write(registry.stacks(job).encode(errors="backslashreplace") + b"\n")


@root.command()
@_job(required=True, with_ended=False)
def stop(job: str) -> None:
    """Stop a job as SIGTERM does, and wait until it is gone.

    JOB is its id, its record or its launcher's pid.
    """
    from oarlock.launcher.jobs import ending

    if not ending.stop(job):
        print(f"oarlock: job {printable(job)} has ended already", file=sys.stderr)


@root.command()
@_job(required=True, with_ended=True)
def wait(job: str) -> int:
    """Wait until a job has ended, and exit with its code.

    JOB is its id, its record or its launcher's pid.
    """
    from oarlock.launcher.jobs import ending
    from oarlock.views import wording

    code, recorded = ending.wait(job)
    if recorded and recorded.cause:
        print(f"oarlock: {wording.outcome(recorded)}", file=sys.stderr)
    return code


@root.command(cls=JobCommand, sections={"Options": "--nprocs"})
@click.argument("words", metavar="[SCRIPT [ARGS]...]", nargs=-1, shell_complete=complete_path)
@click.option("--explain", is_flag=True, help="Say where each value comes from.")
@_json
@click.option("--rank", type=int, metavar="N", help="Show only this rank.")
@click.option("--export", is_flag=True, help="Print one rank's variables as shell lines.")
@click.option(
    "--assume-gpus", type=_GPU_COUNT, metavar="N", help="Plan as if this host had N GPUs."
)
# This changes no plan, but a pasted command line may have it.
@click.option("--detach", is_flag=True, hidden=True, expose_value=False)
def env(
    flags: Flags,
    words: Sequence[str],
    explain: bool,
    as_json: bool,
    rank: int | None,
    export: bool,
    assume_gpus: int | None,
) -> None:
    """Show each rank's variables, and start nothing.

    It also takes all options of oarlock launch.
    """
    from oarlock.env.spec import make_spec
    from oarlock.views import env as env_view

    spec = make_spec(flags, words or None, os.environ, assume_gpus)
    env_view.show(spec, rank, explain=explain, as_json=as_json, export=export)


@root.command()
def doctor() -> int:
    """Check this machine, and run a real two-rank job."""
    from oarlock.views import doctor as doctor_view

    is_healthy = doctor_view.show()
    if not is_healthy:
        return 1
    return 0


@root.command(cls=JobCommand, sections={"Options": "--nprocs --hosts --device"})
@click.option(
    "--op",
    default="all_reduce",
    metavar="NAME",
    help="all_reduce, broadcast, all_gather, reduce_scatter or all_to_all. Default: all_reduce.",
)
@click.option("--backend", default="auto", metavar="NAME", help="auto, cpu, shm, tcp or nccl.")
@click.option(
    "--smallest", default="8", metavar="SIZE", help="The fewest bytes from a rank. Default: 8."
)
@click.option("--largest", default="32M", metavar="SIZE", help="The most. Default: 32M.")
@click.option("--shared", is_flag=True, help="Use arrays from group.empty.")
def bench(flags: Flags, op: str, backend: str, smallest: str, largest: str, shared: bool) -> int:
    """Measure a collective's latency and bandwidth by size.

    It checks every result, and starts at least 2 ranks unless -n is given. It also takes the other
    options of oarlock launch.
    """
    from oarlock.launcher import bench as bench_job

    words = bench_job.words(op, backend, smallest, largest, shared)
    flags = bench_job.flags(flags)
    return Keeper().run(flags, words)


@root.command(cls=JobCommand, sections={"Options": "--nnodes --nprocs"})
@_script
@click.option(
    "--image", required=True, metavar="IMAGE", help="An image with oarlock and the script."
)
@click.option("--name", default="train", metavar="NAME", help="The Job's name. Default: train.")
@click.option(
    "--secret", default="", metavar="NAME", help="The Secret with the token. Default: NAME-token."
)
@click.option(
    "--gpus-per-host", type=_GPU_COUNT, default=0, metavar="N", help="The NVIDIA GPUs of each pod."
)
def manifest(
    flags: Flags, words: Sequence[str], image: str, name: str, secret: str, gpus_per_host: int
) -> None:
    """Print a Kubernetes Job that runs a script on --nnodes pods.

    It also takes the options of oarlock launch, except those that list or place the hosts.
    """
    from oarlock.launcher.cluster.kubernetes import render

    print(render(flags, words, image=image, name=name, secret=secret, gpus=gpus_per_host), end="")


@root.command()
@click.option(
    "--listen",
    default="",
    metavar="HOST:PORT",
    help="Where hosts reach it. Default: port 29500 on every address.",
)
def rendezvous(listen: str) -> int:
    """Be the --master of jobs on other hosts.

    It serves one job at a time, none of whose hosts is then special.
    """
    from oarlock.launcher.cluster import hub_command

    return hub_command.serve(listen)
