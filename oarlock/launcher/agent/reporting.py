"""The subscribers that turn an agent's events into console messages and outcome.json."""

from functools import partial

from oarlock import paths
from oarlock.launcher.agent.record_entries import without_variables
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.events import (
    AttemptStarted,
    Event,
    JobEnded,
    JobStarted,
    Notice,
    Recording,
    Recovered,
    Restarting,
)
from oarlock.launcher.failure import report
from oarlock.launcher.output.console import Console
from oarlock.launcher.output.logs import Logs

_SAY_WHY_AFTER = 3.0  # A recovery that takes longer than so many seconds is announced.


class Progress:
    """Prints every notice, and says why the ranks are restarting.

    The report of a failure that ranks survive is held back until they have recovered or failed to,
    so that it can tell the whole story.
    """

    def __init__(self, loop: Loop, console: Console) -> None:
        self._loop = loop
        self._console = console
        self._held: Restarting | None = None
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
            case Restarting(shares_state=False):
                pass  # A pool tells its caller itself.
            case Restarting() as restarting:
                self._report_held("the recovery was cut short")
                self._held = restarting
                if restarting.kept:
                    self._loop.after(_SAY_WHY_AFTER, partial(self._explain_wait, restarting))
                else:
                    self._report_held()
            case Recovered(_, step, seconds):
                self._report_held(report.describe_recovery(step, seconds), has_recovered=True)
            case JobEnded():
                self._report_held("the job ended before it had recovered")

    def _explain_wait(self, restarting: Restarting) -> None:
        if self._held is restarting and restarting.failure:
            self._console.say(f"recovering, as {restarting.failure.summary}")

    def _report_held(self, ending: str = "", has_recovered: bool = False) -> None:
        if self._held is None:
            return
        failure, restart, most, regroup, kept, replaced, fallback, _ = self._held
        self._held = None
        if failure is None:
            text = report.describe_regroup(regroup, kept, fallback)
        else:
            text = report.describe_restart(restart, most, kept, replaced, fallback)
        if ending:
            text += f"; {ending}"
        if failure is None:
            self._console.say(text)
        else:
            parts = failure, self._job_id, text, self._record
            self._console.show(partial(report.render, *parts, has_recovered=has_recovered))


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
