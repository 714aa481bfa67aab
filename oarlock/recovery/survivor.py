"""Lets this process outlive its attempt, and be a rank of the next one.

`launcher/ranks/offers.py` has the agent's end and the messages. The bootstrap calls `connect` as
soon as this module has been imported.
"""

import contextlib
import gc
import os
import queue
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING

from oarlock.kernels.cancellation import GroupDropped
from oarlock.launcher.bootstrap._oarlock_endings import exception_fields
from oarlock.launcher.failure.raised import Raised
from oarlock.launcher.ranks import offers
from oarlock.launcher.requests import Resumed
from oarlock.rendezvous import protocol

if TYPE_CHECKING:
    from oarlock.launcher.bootstrap._oarlock_connection import AgentConnection

_SHORT_STEP = 1.0  # The agent need not hear of steps that take fewer seconds than this.

_agent: "AgentConnection | None" = None


def connect(agent: "AgentConnection") -> None:
    global _agent
    _agent = agent


def is_effect(error: BaseException) -> bool:
    """Say whether an exception is only the effect of another rank's loss."""
    return _describe(error).is_effect


class Survivor:
    """A standing offer to survive. All methods are for the main thread."""

    _is_offered = False  # A process makes one offer at a time, and a pool's rank has made it.

    @classmethod
    def offer(cls, on_loss: Callable[[str], None], shares_state: bool = True) -> "Survivor | None":
        """Make the offer, or return None if this process has no agent to make it to.

        `on_loss` is called on another thread when the attempt is ending, with the reason. It must
        free the main thread from any wait for other ranks, so that that can call `wait`.
        """
        if _agent is None or not _agent.is_open() or Survivor._is_offered:
            return None
        try:
            unix_socket = socket.socket(fileno=_agent.open_line("offer").detach())
            unix_socket.setblocking(True)  # The script may have set a default timeout.
            # The agent reads lines of text until it has answered.
            if not unix_socket.recv(1):
                return None
        except OSError:
            return None
        return cls(_agent, unix_socket, on_loss, shares_state)

    def __init__(
        self,
        agent: "AgentConnection",
        unix_socket: socket.socket,
        on_loss: Callable[[str], None],
        shares_state: bool,
    ) -> None:
        self.is_told = False  # The agent has said that this attempt is ending.
        self._agent = agent
        self._socket = unix_socket
        self._on_loss = on_loss
        self._pid = os.getpid()
        self._step_began = time.monotonic()
        self._longest_step = _SHORT_STEP
        Survivor._is_offered = True
        # The thread passes each message on once it has acted on it, and None at the socket's end.
        self._messages: queue.SimpleQueue[offers.FromAgent | None] = queue.SimpleQueue()
        self._may_listen = threading.Event()
        self._send(offers.Offers(shares_state))
        self._thread = threading.Thread(target=self._listen, name="oarlock-survivor", daemon=True)
        self._thread.start()

    def wait(self, error: BaseException | None, step: int | None = None, refusal: str = "") -> bool:
        """Wait for the next attempt, and return False if this process has no part in it.

        Call this once all groups are dropped. `error` is that of a collective, if one has failed.
        `step` is that of the state which this rank can give to others, and a `refusal` says why
        all ranks must restart. Afterwards the variables are those of the new attempt, and
        `oarlock.init()` meets its ranks.
        """
        if error is not None and not self.is_told:
            self._send(offers.Interrupted(_describe(error)))
        while (message := self._messages.get()) is not None:
            if isinstance(message, offers.AttemptEnding):
                self._send(offers.Ready(step, refusal))
                # Dropped groups are cycles that hold sockets, and a script may have turned the
                # collector off. This rank has to wait for the new ones now anyway.
                gc.collect()
            else:
                self._enter(message)
                return True
        self._messages.put(None)
        return False

    def raise_if_told(self) -> None:
        if self.is_told:
            raise GroupDropped("the attempt is ending")

    def begin_steps(self) -> None:
        self._step_began = time.monotonic()

    def end_step(self) -> None:
        """Tell the agent how long steps can take, so that after a loss it waits for one to end."""
        now = time.monotonic()
        seconds = now - self._step_began
        self._step_began = now
        if seconds > self._longest_step:
            self._longest_step = seconds
            self._send(offers.LongStep(seconds))

    def met(self) -> None:
        """Tell the agent that all ranks have arrived, so --collective-timeout applies again."""
        self._send(offers.Met())

    def resumed(self, step: int) -> None:
        """Tell the agent that the job goes on from this step."""
        self._send(Resumed(step))

    def close(self) -> None:
        """Take the offer back. The agent is also told whether an exception is the reason."""
        if os.getpid() != self._pid:
            return
        self._send(offers.Leaves(by_error=sys.exc_info()[0] is not None))
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        while self._thread.is_alive():  # It may be about to wait for `_enter`.
            self._may_listen.set()
            self._thread.join(0.1)
        self._socket.close()
        Survivor._is_offered = False

    def _send(self, message: offers.FromRank) -> None:
        with contextlib.suppress(OSError):  # The thread will find that the agent has gone.
            self._socket.sendall(protocol.frame(message), socket.MSG_NOSIGNAL)

    def _listen(self) -> None:
        reader = protocol.FrameReader(offers.FromAgent)
        with contextlib.suppress(OSError):
            while data := self._socket.recv(1 << 16):
                for message in reader.feed(data):
                    self._act_on(message)
        self._messages.put(None)

    def _act_on(self, message: offers.FromAgent) -> None:
        if isinstance(message, offers.NextAttempt):
            # That attempt may end at once. `on_loss` must then find it entered, not half so.
            self._may_listen.clear()
            self._messages.put(message)
            self._may_listen.wait()
            return
        self.is_told = True
        try:
            self._on_loss(message.reason)
        except Exception:
            traceback.print_exc()
        self._messages.put(message)

    def _enter(self, attempt: offers.NextAttempt) -> None:
        try:
            for name, value in attempt.variables.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
            self._agent.enter_next_attempt(os.environ["RANK"])
            # A rank of a pool that has never made a group need not import ZeroMQ or NumPy.
            if connection := sys.modules.get("oarlock.rendezvous.store.connection"):
                connection.enter_next_attempt(int(os.environ["RANK"]))
            if generations := sys.modules.get("oarlock.kernels.generations"):
                generations.enter_next_attempt()
        finally:
            self.is_told = False
            self._may_listen.set()


def _describe(error: BaseException) -> Raised:
    summary, origin, text = exception_fields(error)
    return Raised(summary, origin, text, printed=False)
