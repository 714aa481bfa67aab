"""Passes the ranks' displays and prompts on to a notebook, and the user's answers back.

A rank opens a connection for each message, and waits until the agent closes it. The agent first
passes on what the rank has printed, so the message takes its place among the rank's lines.
"""

import contextlib
import os
import socket
from collections.abc import Callable
from functools import partial

from oarlock.env.spec import STDOUT
from oarlock.launcher.agent.attempt import Attempt
from oarlock.launcher.base import sockets
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.cluster.client import ClusterClient
from oarlock.launcher.events import Event, EventStream, RankExited
from oarlock.launcher.output import messages
from oarlock.launcher.output.notebook import NotebookConsole
from oarlock.launcher.ranks.process import ProcessFactory
from oarlock.launcher.requests import AtPrompt, RequestRouter, Typed
from oarlock.rendezvous import protocol


class NotebookService:
    def __init__(
        self,
        loop: Loop,
        folder: str,
        events: EventStream,
        requests: RequestRouter,
        cluster: ClusterClient,
        processes: ProcessFactory,
        latest_attempt: Callable[[], Attempt | None],
    ) -> None:
        assert isinstance(processes.console, NotebookConsole)
        self._loop = loop
        self._cluster = cluster
        self._console = processes.console
        self._logs = processes.logs
        self._latest_attempt = latest_attempt
        self._prompts: dict[str, socket.socket] = {}  # These are by the prompt's id.
        self._listener = sockets.Listener(os.path.join(folder, messages.SOCKET_NAME))
        loop.watch(self._listener.fileno(), self._accept)
        events.subscribe(self._on_event)
        requests.on_command(AtPrompt, self._on_at_prompt)
        requests.on_command(Typed, self._on_typed)

    def _accept(self) -> None:
        for connection in sockets.accept_all(self._listener):
            reader = protocol.FrameReader(messages.FromRank)
            self._loop.watch(connection.fileno(), partial(self._read, connection, reader))

    def _read(self, connection: socket.socket, reader: protocol.FrameReader) -> None:
        received = None
        with contextlib.suppress(ConnectionError, protocol.Refusal):
            if data := connection.recv(1 << 20):
                received = reader.feed(data)
        if received == []:  # The message is not whole yet.
            return
        self._loop.unwatch(connection.fileno())
        if not received:
            connection.close()
            return
        message = received[0]
        self._pass_on(message)
        writer = self._console.outlets[STDOUT].writer
        if isinstance(message, messages.Prompted):
            self._prompts[message.prompt_id] = connection
            # The connection ends if the rank is interrupted or dies.
            self._loop.watch(connection.fileno(), partial(self._close_prompt, message.prompt_id))
        elif writer.full:
            writer.when_idle(connection.close)
        else:
            connection.close()

    def _pass_on(self, message: messages.FromRank) -> None:
        attempt = self._latest_attempt()
        is_shown = True
        if attempt and message.rank in attempt.ranks:
            process = attempt.ranks[message.rank].process
            is_shown = process.stdout.is_shown
            process.drain()
            for stream in process.stdout, process.stderr:
                # A progress bar goes on while the loop that it counts shows something.
                if isinstance(message, messages.CallEnded) or not stream.is_drawing:
                    stream.finish_lines()
                else:
                    stream.settle()
            if isinstance(message, messages.CallEnded) and message.call is not None:
                process.stderr.forget_recent()
        if isinstance(message, messages.Displayed) and message.text:
            self._logs.write(message.rank, message.text.encode(errors="backslashreplace") + b"\n")
            message = message._replace(text="")
        if is_shown or isinstance(message, messages.Prompted | messages.CallEnded):
            self._console.send(message)

    def _close_prompt(self, prompt_id: str, answer: bytes = b"") -> None:
        connection = self._prompts.pop(prompt_id)
        self._loop.unwatch(connection.fileno())
        self._loop.write_and_close(connection.detach(), answer)
        self._console.send(messages.PromptClosed(prompt_id))

    def _on_event(self, event: Event) -> None:
        if isinstance(event.change, RankExited) and not event.is_remote:
            self._pass_on(messages.CallEnded(event.change.rank, None))

    def _on_at_prompt(self, request: AtPrompt) -> None:
        self._cluster.pass_to_started_agents(request)
        self._loop.clock.set_paused("prompt", request.is_open)

    def _on_typed(self, request: Typed) -> None:
        self._cluster.pass_to_started_agents(request)
        if request.prompt_id in self._prompts:
            self._close_prompt(request.prompt_id, protocol.encode(request.line))
