"""What all the attempts of a job share."""

from collections.abc import Callable
from typing import NamedTuple

from oarlock.env.ports import Ports
from oarlock.env.spec import Spec
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.output.console import Console
from oarlock.launcher.output.logs import Logs


class StopRequest:
    """What the world outside has asked of the job."""

    stop: int = 0  # the signal behind a request to stop
    kill: bool = False  # with no more waiting


class Context(NamedTuple):
    spec: Spec
    ports: Ports
    folder: str  # for sockets
    loop: Loop
    console: Console
    logs: Logs
    orders: StopRequest
    tell: Callable[..., None]  # news for the caller of spawn(), if there is one
    started_at: float
    posted: bool  # by a front, which speaks for the job
    helpers: dict[int, Callable[[int], None]]  # children that are no ranks: who hears of their exit

    def announce(self, message: str) -> None:
        """Of the job as a whole."""
        if not self.posted:
            self.console.say(message)
