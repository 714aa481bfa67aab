"""The agent's side of `--detach`: it lets the command go once the ranks have started."""

import contextlib
import os

from oarlock.env.spec import STDERR, Spec
from oarlock.launcher.agent.channels import follow_requests
from oarlock.launcher.agent.recording import LAST_WRITE, Recorder
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.events import AttemptStarted, Event, RankStarted
from oarlock.launcher.output.console import Console
from oarlock.launcher.requests import RequestRouter


class Detacher:
    """Subscribes to an agent's events. The command waits at the other end of the `channel`."""

    def __init__(
        self,
        loop: Loop,
        requests: RequestRouter,
        console: Console,
        spec: Spec,
        recorder: Recorder | None,
        channel: int,
    ) -> None:
        self._loop = loop
        self._stderr = console.outlets[STDERR].writer
        self._spec = spec
        self._recorder = recorder
        self._channel = channel
        self._attempt: AttemptStarted | None = None
        self._started: list[int] = []  # This has the attempt's number for each rank's start.
        self._is_due = False
        self._is_done = False
        follow_requests(loop, channel, requests)

    def __call__(self, event: Event) -> None:
        if self._is_due:
            return
        match event.change:
            case AttemptStarted() as attempt:
                self._attempt = attempt
            case RankStarted(attempt=number):
                self._started.append(number)
        if not self._have_all_started():
            return
        self._is_due = True
        if self._recorder is None:
            self._detach()
            return
        # The user's next command may ask for the record, and must hear if there can be none.
        self._recorder.when_written(self._detach)
        self._loop.after(LAST_WRITE / 2, self._detach)

    def _have_all_started(self) -> bool:
        if self._attempt is None:
            return False
        expected = self._spec.host.size
        if self._spec.is_remote_launcher:
            expected = self._attempt.size
        return self._started.count(self._attempt.attempt) >= expected

    def _detach(self) -> None:
        if not self._is_done:
            self._is_done = True
            self._loop.unwatch(self._channel)
            self._stderr.submit(self._release_command)  # This follows all that was said so far.

    def _release_command(self) -> None:
        assert self._attempt
        os.dup2(1, 2)  # Our stdout is /dev/null.
        with contextlib.suppress(OSError), open(self._channel, "wb") as channel:
            channel.write(os.fsencode(self._attempt.job_id))
