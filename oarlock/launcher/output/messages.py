"""What an agent's stdout carries to a notebook's kernel, in place of tagged lines.

A remote launcher passes its agents' output on line by line. So messages travel as lines of text,
each with a mark, the sender's name, the number of pieces that follow, and a piece of a message in
Base64. Any other line, such as one of the agent's own or of ssh's, is plain text.
"""

import binascii
import contextlib
import re
from collections import defaultdict
from typing import NamedTuple

from oarlock.rendezvous import protocol

SOCKET_NAME = "notebook"  # In the job's folder, an agent listens for its ranks under this name.

_PIECE = 256 << 10  # bytes
_LINE = re.compile(rb"\x1eoarlock (\w+) (\d+) ([\w+/=]*)\Z")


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
    data = protocol.encode(message)
    starts = range(0, len(data), _PIECE)
    lines = []
    for number, start in enumerate(starts, 1):
        piece = binascii.b2a_base64(data[start : start + _PIECE])
        lines.append(b"\x1eoarlock %s %d %s" % (sender.encode(), len(starts) - number, piece))
    return b"".join(lines)


class MessageReader:
    """Collects a launcher's output, and cuts it into messages and lines of plain text."""

    def __init__(self) -> None:
        self._unfinished = b""
        self._pieces: dict[bytes, list[bytes]] = defaultdict(list)  # These are by sender.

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
                sender, pieces_to_come, piece = match.groups()
                self._pieces[sender].append(piece)
                if pieces_to_come == b"0":
                    # A sender that dies leaves a line cut short. That must cost only its message.
                    with contextlib.suppress(binascii.Error, protocol.Refusal):
                        data = b"".join(map(binascii.a2b_base64, self._pieces.pop(sender)))
                        found.append(protocol.decode(data, Message))
            else:
                found.append(line)
        return found
