"""What an agent's stdout carries to a notebook's kernel, in place of tagged lines.

A remote launcher passes its agents' output on line by line. So messages travel as lines of text,
each with a mark, the sender's name and a piece of the sender's frames in Base64. Any other line,
such as one of the agent's own or of ssh's, is plain text.
"""

import binascii
import re
from collections import defaultdict
from typing import NamedTuple

from oarlock.rendezvous import protocol

SOCKET_NAME = "notebook"  # In the job's folder, an agent listens for its ranks under this name.

_PIECE = 256 << 10  # bytes
_LINE = re.compile(rb"\x1eoarlock (\w+) ([\w+/=]+)\Z")


class Printed(NamedTuple):
    rank: int
    stream: int
    lines: bytes
    taken_back: list[bytes]  # These were the last lines, and the rank is drawing on them again.


class Drawn(NamedTuple):
    """These are now a stream's unfinished rows, such as progress bars."""

    rank: int
    stream: int
    rows: list[bytes]


class Displayed(NamedTuple):
    rank: int
    bundle: str  # This is the JSON of Jupyter's data and metadata, as a pair.
    text: str  # The rank's log gets this.
    display_id: str  # This is empty if the display will never be updated.
    is_update: bool


class Cleared(NamedTuple):
    rank: int
    wait: bool


class Prompted(NamedTuple):
    """A rank waits for a line from the user. The request `Typed` answers it."""

    rank: int
    prompt_id: str
    text: str
    is_secret: bool


class PromptClosed(NamedTuple):
    """The rank has its answer, or no longer wants one."""

    prompt_id: str


class CallEnded(NamedTuple):
    """All that the rank has written in a pool's call has come before this."""

    rank: int
    call: int | None  # None says that the rank has exited.


FromRank = Displayed | Cleared | Prompted | CallEnded
Message = Printed | Drawn | PromptClosed | FromRank


def as_lines(sender: str, message: Message) -> bytes:
    frame = protocol.frame(message)
    lines = []
    for start in range(0, len(frame), _PIECE):
        piece = binascii.b2a_base64(frame[start : start + _PIECE])
        lines.append(b"\x1eoarlock %s %s" % (sender.encode(), piece))
    return b"".join(lines)


class MessageReader:
    """Collects a launcher's output, and cuts it into messages and lines of plain text."""

    def __init__(self) -> None:
        self._unfinished = b""
        self._frames: dict[bytes, protocol.FrameReader] = defaultdict(
            lambda: protocol.FrameReader(Message)
        )

    def feed(self, data: bytes) -> list[Message | bytes]:
        """Return what `data` completes. It is empty at the end of the output."""
        if not data and self._unfinished:
            data = b"\n"
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        found: list[Message | bytes] = []
        for line in lines:
            if match := _LINE.search(line):
                if match.start():  # A login script may have left its line unfinished.
                    found.append(line[: match.start()])
                found += self._frames[match[1]].feed(binascii.a2b_base64(match[2]))
            else:
                found.append(line)
        return found
