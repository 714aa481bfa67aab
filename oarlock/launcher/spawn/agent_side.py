"""The agent's line to the program that called spawn(): news goes out, and orders come in."""

import linecache
import os
import signal
from collections.abc import Callable
from typing import Any, NamedTuple

from oarlock.launcher.base.loop import Loop
from oarlock.launcher.output.writer import Writer
from oarlock.rendezvous import protocol


class Origin(NamedTuple):
    """What the agent of a spawned job knows about its caller."""

    channel: int | None  # None on another host
    title: str
    path: list[str]  # its sys.path
    argv: list[str]
    sources: dict[str, list[str]]  # the lines of code that is in no file, such as cells
    slots: dict[int, int]  # by rank, where it leaves its result


class Caller:
    def __init__(self, loop: Loop, channel: int, obey: Callable[[int], None]) -> None:
        self.writer = Writer(loop, lambda *_: None)
        self._loop = loop
        self._channel = channel
        self._obey = obey
        loop.watch(self._channel, self._on_order)

    def tell(self, *event: Any) -> None:
        self.writer.write(self._channel, protocol.encode_fields(*event))

    def _on_order(self) -> None:
        try:
            numbers = os.read(self._channel, 64)
        except OSError:
            numbers = b""
        if not numbers:  # the caller has died
            self._loop.unwatch(self._channel)
        for number in numbers or [signal.SIGKILL]:
            self._obey(number)


def register_sources(sources: dict[str, list[str]]) -> None:
    for name, lines in sources.items():
        # With no modification time, linecache never looks for the file.
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
