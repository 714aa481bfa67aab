"""The agent's socket to the program that called spawn(): events go out, and requests come in."""

import os

from oarlock.launcher.agent.channels import follow_requests
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.description import Caller
from oarlock.launcher.events import Event
from oarlock.launcher.output.writer import Writer
from oarlock.launcher.requests import RequestRouter, StoreResult
from oarlock.rendezvous import protocol


class CallerChannel:
    """Subscribes to the agent's events."""

    def __init__(self, loop: Loop, caller: Caller, requests: RequestRouter) -> None:
        assert caller.channel is not None
        # A write fails only if the caller has died, and reading from the socket tells us that.
        self.writer = Writer(loop, lambda descriptor, error: None)
        self._channel = caller.channel
        self._result_files = caller.result_files
        follow_requests(loop, caller.channel, requests)
        requests.on_command(StoreResult, self._store_result)

    def __call__(self, event: Event) -> None:
        self.writer.write(self._channel, protocol.frame(event))

    def _store_result(self, piece: StoreResult) -> None:
        """Put a remote rank's result where a rank on this host would have written it."""
        file = self._result_files[piece.rank]
        os.ftruncate(file, piece.offset)  # This drops the result of an earlier attempt.
        os.pwrite(file, piece.data, piece.offset)
