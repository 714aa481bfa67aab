"""The subscribers that turn an agent's events into console messages and outcome.json."""

from functools import partial

from oarlock.launcher.events import AttemptStarted, Event, JobEnded, Notice, Restarting
from oarlock.launcher.failure import report
from oarlock.launcher.output.console import Console
from oarlock.launcher.output.logs import Logs


class Progress:
    """Prints every notice, and says why the ranks are restarting."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._job_id = ""

    def __call__(self, event: Event) -> None:
        match event.change:
            case AttemptStarted(job_id=job_id):
                self._job_id = job_id
            case Notice(text):
                self._console.say(text)
            case Restarting(failure, restart, max_restarts) if failure:
                result = "going on with the other hosts"
                if restart is not None:
                    result = f"restart {restart} of {max_restarts}"
                self._console.show(partial(report.render, failure, self._job_id, result))
            case Restarting(regroup=regroup):
                self._console.say(f"restarting the ranks, as {regroup}")


class FinalReport:
    """Prints the report with which a failed job ends."""

    def __init__(self, console: Console) -> None:
        self._console = console

    def __call__(self, event: Event) -> None:
        if not isinstance(event.change, JobEnded):
            return
        outcome = event.change.outcome
        if outcome.failure and outcome.attempts == 0:
            self._console.say(f"error: {outcome.failure.summary}")
        elif outcome.failure:
            result = f"exit code {outcome.exit_code}"
            self._console.show(partial(report.render, outcome.failure, outcome.job_id, result))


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

    def __call__(self, event: Event) -> None:
        if not isinstance(event.change, JobEnded):
            return
        outcome = event.change.outcome
        if outcome.attempts > 0 or self._even_without_attempts:
            self._logs.write_outcome(self._folder, outcome.to_json())
