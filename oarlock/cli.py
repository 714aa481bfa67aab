"""Defines the commands of `oarlock`. Each one parses its options, calls a function and prints.

Every job waits for this module's imports, so a command imports what only it needs when it runs.
The docstring of a command is its text in --help.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NoReturn

import typer

import oarlock
from oarlock.env.values import MAX_RANKS
from oarlock.errors import SettingError, UsageError
from oarlock.flags import JOB_COMMAND, JobCommand, given_flags, takes_job_options
from oarlock.launcher.keeper import Keeper

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

Words = Annotated[list[str] | None, typer.Argument(metavar="SCRIPT [ARGS]...", show_default=False)]


def _all_jobs() -> list[str]:
    from oarlock.launcher.jobs import completion

    return completion.job_names(with_ended=True)


def _running_jobs() -> list[str]:
    from oarlock.launcher.jobs import completion

    return completion.job_names(with_ended=False)


_JOB_HELP = "Its id, its record or its launcher's pid."
AnyJob = Annotated[str, typer.Argument(metavar="JOB", help=_JOB_HELP, autocompletion=_all_jobs)]
RunningJob = Annotated[
    str, typer.Argument(metavar="JOB", help=_JOB_HELP, autocompletion=_running_jobs)
]
JobOrLatest = Annotated[
    str | None,
    typer.Argument(
        metavar="[JOB]", help=f"{_JOB_HELP} Default: the latest.", autocompletion=_all_jobs
    ),
]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"oarlock {oarlock.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Start, watch and connect the processes of a multi-process job."""


@contextmanager
def _reporting_usage_errors() -> Iterator[None]:
    """Print the user's mistake as one line, with no traceback, and exit with code 2."""
    try:
        yield
    except UsageError as error:
        print(f"oarlock: error: {error}", file=sys.stderr)
        raise typer.Exit(2) from None


@app.command(cls=JobCommand, context_settings=JOB_COMMAND)
@takes_job_options()
def launch(
    context: typer.Context,
    words: Words = None,
    detach: Annotated[
        bool,
        typer.Option("--detach", help="Run in the background, and print the job's id."),
    ] = False,
    **options: Any,
) -> None:
    """Run a script, a module or a program on several ranks.

    Whatever follows the script reaches it untouched. The options of torchrun and of
    paddle.distributed.launch work too: see docs/migrating.md.
    """
    with _reporting_usage_errors():
        keeper = context.obj or Keeper()  # `__main__` has usually started one already.
        if detach:
            keeper.close()  # It belongs to this terminal's session.
            _launch_detached(list(given_flags(options)), words or [])
        code = keeper.run(given_flags(options), words or [])
    os._exit(code)  # Nothing is buffered, and shutting down the interpreter would take 10 ms.


def _launch_detached(flags: list[tuple[str, str]], words: list[str]) -> NoReturn:
    from oarlock.launcher import detach
    from oarlock.text import printable

    job_id, code = detach.start(flags, words)
    if job_id is not None and sys.stdout.isatty():
        print(printable(job_id))
    elif job_id is not None:  # A script gets the very id, to give it to the next command.
        print(job_id)
    raise typer.Exit(code)


@app.command(cls=JobCommand, context_settings=JOB_COMMAND)
@takes_job_options()
def env(
    words: Words = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say where each value comes from.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    rank: Annotated[int | None, typer.Option(metavar="N", help="Show only this rank.")] = None,
    export: Annotated[
        bool, typer.Option("--export", help="Print one rank's variables as shell lines.")
    ] = False,
    assume_gpus: Annotated[
        int | None,
        typer.Option(min=0, max=MAX_RANKS, metavar="N", help="Plan as if this host had N GPUs."),
    ] = None,
    # This changes no plan, but a pasted command line may have it.
    detach: Annotated[bool, typer.Option("--detach", hidden=True)] = False,
    **options: Any,
) -> None:
    """Show what each rank would get, starting nothing."""
    from oarlock.env.spec import make_spec
    from oarlock.views import env as env_view

    with _reporting_usage_errors():
        spec = make_spec(given_flags(options), words or None, os.environ, assume_gpus)
        env_view.show(spec, rank, explain=explain, as_json=as_json, export=export)


@app.command()
def ps(
    with_ended: Annotated[
        bool, typer.Option("--all", "-a", help="List ended jobs too, with a line for each job.")
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Refresh every second until Ctrl-C.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, a line for each refresh.")
    ] = False,
) -> None:
    """List your running jobs and what each rank is doing."""
    from oarlock.views import ps as ps_view

    with _reporting_usage_errors():
        ps_view.show(watch=watch, as_json=as_json, with_ended=with_ended)


@app.command()
def logs(
    job: JobOrLatest = None,
    rank: Annotated[
        str | None,
        typer.Option(metavar="RANKS", help="Only these ranks, such as 3 or 0,4-7, or server s0."),
    ] = None,
    tail: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Only the last N lines.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the job ends. Ctrl-C leaves it be.")
    ] = False,
    timestamps: Annotated[
        bool, typer.Option("--timestamps", "-t", help="Put its time before each line.")
    ] = False,
) -> None:
    """Print the output of a running or ended job."""
    from oarlock.records import jobs
    from oarlock.views import logs as logs_view

    with _reporting_usage_errors():
        ranks = logs_view.parse_ranks(rank)
        logs_view.show(jobs.find(job), ranks=ranks, tail=tail, follow=follow, timestamps=timestamps)


@app.command()
def report(
    job: JobOrLatest = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a web page with plots.")
    ] = None,
) -> None:
    """Say how a job has fared, why, and what its ranks have used."""
    from oarlock.records import jobs
    from oarlock.views import report as report_view
    from oarlock.views import report_page

    with _reporting_usage_errors():
        if as_json and html is not None:
            raise SettingError("--json and --html conflict", "give only one")
        found = report_view.Report(jobs.find(job))
        if html is not None:
            report_page.write(found, html)
        elif as_json:
            report_view.show_json(found)
        else:
            report_view.show_text(found)


@app.command()
def stop(job: RunningJob) -> None:
    """Stop a job as SIGTERM does, and wait until it is gone."""
    from oarlock.launcher.jobs import ending
    from oarlock.text import printable

    with _reporting_usage_errors():
        was_running = ending.stop(job)
    if not was_running:
        print(f"oarlock: job {printable(job)} has ended already", file=sys.stderr)


@app.command()
def wait(job: AnyJob) -> None:
    """Wait until a job has ended, and exit with its code."""
    from oarlock.launcher.jobs import ending
    from oarlock.views import wording

    with _reporting_usage_errors():
        code, recorded = ending.wait(job)
    if recorded and recorded.cause:
        print(f"oarlock: {wording.outcome(recorded)}", file=sys.stderr)
    raise typer.Exit(code)


@app.command()
def stacks(
    job: Annotated[
        str | None,
        typer.Argument(
            metavar="[JOB]",
            help="Its id or its launcher's pid, if several are running.",
            autocompletion=_running_jobs,
        ),
    ] = None,
) -> None:
    """Show the Python stacks of a job's ranks.

    Equal ones are merged, and the odd one out comes first.
    """
    from oarlock.launcher.jobs import registry

    with _reporting_usage_errors():
        text = registry.stacks(job)
    sys.stdout.buffer.write(text.encode(errors="backslashreplace") + b"\n")


@app.command(context_settings={"token_normalize_func": JOB_COMMAND["token_normalize_func"]})
@takes_job_options(unlisted=("module", "preload", "server-num"))
def bench(
    op: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="all_reduce, broadcast, all_gather, reduce_scatter or all_to_all."
        ),
    ] = "all_reduce",
    backend: Annotated[
        str, typer.Option(metavar="NAME", help="auto, cpu, shm, tcp or nccl.")
    ] = "auto",
    smallest: Annotated[
        str, typer.Option(metavar="SIZE", help="The fewest bytes that a rank gives.")
    ] = "8",
    largest: Annotated[str, typer.Option(metavar="SIZE", help="The most.")] = "32M",
    shared: Annotated[bool, typer.Option("--shared", help="Use arrays from group.empty.")] = False,
    **options: Any,
) -> None:
    """Measure a collective's latency and bandwidth by size.

    It checks every result, and starts at least 2 ranks unless -n is given.
    """
    from oarlock.launcher import bench as bench_job

    with _reporting_usage_errors():
        words = bench_job.words(op, backend, smallest, largest, shared)
        flags = bench_job.flags(list(given_flags(options)))
        code = Keeper().run(flags, words)
    raise typer.Exit(code)


@app.command(context_settings=JOB_COMMAND)
@takes_job_options(unlisted=("hosts", "hostfile", "ssh", "master", "node-rank"))
def manifest(
    image: Annotated[
        str,
        typer.Option(
            "--image", metavar="IMAGE", help="A container image with oarlock and the script."
        ),
    ],
    words: Words = None,
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="The name of the Job and its Service.")
    ] = "train",
    secret: Annotated[
        str, typer.Option(metavar="NAME", help="The Secret with the token. Default: NAME-token.")
    ] = "",
    gpus_per_host: Annotated[
        int,
        typer.Option(
            min=0, max=MAX_RANKS, metavar="N", help="The NVIDIA GPUs that a pod asks for."
        ),
    ] = 0,
    **options: Any,
) -> None:
    """Print a Kubernetes Job that runs a script on --nnodes pods."""
    from oarlock.launcher.cluster.kubernetes import render

    with _reporting_usage_errors():
        flags = list(given_flags(options))
        text = render(flags, words or [], image=image, name=name, secret=secret, gpus=gpus_per_host)
    print(text, end="")


@app.command()
def rendezvous(
    listen: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT", help="Where hosts reach it. Default: port 29500 on every address."
        ),
    ] = "",
) -> None:
    """Be the --master of jobs on other hosts.

    It serves one job at a time, none of whose hosts is then special.
    """
    from oarlock.launcher.cluster import hub_command

    with _reporting_usage_errors():
        code = hub_command.serve(listen)
    raise typer.Exit(code)


@app.command()
def doctor() -> None:
    """Check this machine, and run a real two-rank job."""
    from oarlock.views import doctor as doctor_view

    is_healthy = doctor_view.show()
    if not is_healthy:
        raise typer.Exit(1)
