"""The subscribers that turn an agent's events into console messages and outcome.json."""

from functools import partial

from oarlock import paths
from oarlock.launcher.agent.record_entries import without_variables
from oarlock.launcher.events import (
    AttemptStarted,
    Event,
    JobEnded,
    JobStarted,
    Notice,
    Recording,
    Restarting,
)
from oarlock.launcher.failure import report
from oarlock.launcher.output.console import Console
from oarlock.launcher.output.logs import Logs


class Progress:
    """Prints every notice, and says why the ranks are restarting."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._job_id = ""
        self._record: str | None = None

    def __call__(self, event: Event) -> None:
        match event.change:
            case AttemptStarted(job_id=job_id):
                self._job_id = job_id
            case Recording() as recording:
                self._record = recording.key
            case Notice(text) if not event.is_remote:  # The other host has printed its own.
                self._console.say(text)
            case Restarting(failure, restart, max_restarts) if failure:
                result = "going on with the other hosts"
                if restart is not None:
                    result = f"restart {restart} of {max_restarts}"
                self._console.show(
                    partial(report.render, failure, self._job_id, result, self._record)
                )
            case Restarting(regroup=regroup):
                self._console.say(f"restarting the ranks, as {regroup}")


class FinalReport:
    """Prints the report with which a failed job ends."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._record: str | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event.change, Recording):
            self._record = event.change.key
        if not isinstance(event.change, JobEnded):
            return
        outcome = event.change.outcome
        if outcome.failure and outcome.attempts == 0:
            self._console.say(f"error: {outcome.failure.summary}")
        elif outcome.failure:
            result = f"exit code {outcome.exit_code}"
            self._console.show(
                partial(report.render, outcome.failure, outcome.job_id, result, self._record)
            )


class HostMessages:
    """Prints only what concerns this host. The remote launcher prints what concerns the job."""

    def __init__(self, console: Console) -> None:
        self._console = console

    def __call__(self, event: Event) -> None:
        match event.change:
            case Notice(text, is_job_wide=False):
                self._console.say(text)
            case JobEnded(outcome) if outcome.failure and outcome.attempts == 0:
                # This host never joined, so the remote launcher can learn why only from stderr.
                self._console.say(f"error: {outcome.failure.summary}")


class OutcomeFile:
    """Writes outcome.json when the job ends."""

    def __init__(self, logs: Logs, folder: str, even_without_attempts: bool) -> None:
        self._logs = logs
        self._folder = folder
        self._even_without_attempts = even_without_attempts
        self._about_job: dict[str, object] = {}

    def __call__(self, event: Event) -> None:
        if isinstance(event.change, JobStarted):
            self._about_job = {
                "command": without_variables(event.change.command),
                "folder": paths.working_folder(),
                "started": event.time,
            }
        if not isinstance(event.change, JobEnded):
            return
        outcome = event.change.outcome
        if outcome.attempts > 0 or self._even_without_attempts:
            text = outcome.to_json(self._about_job | {"ended": event.time})
            self._logs.write_outcome(self._folder, text)
