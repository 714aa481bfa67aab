"""What the keeper tells the agent that it has forked: the job to run, and who asked for it."""

import linecache
from typing import NamedTuple

_MOST_SOURCES = 1000  # A pool is sent new code for as long as it lives.
_registered: dict[str, None] = {}  # These are the sources' names, the oldest first.


class Caller(NamedTuple):
    """The program that called spawn()."""

    # This socket carries events to the caller and requests from it. Other hosts have none.
    channel: int | None
    title: str  # `oarlock ps` shows this in place of a command.
    path: list[str]  # This is the caller's sys.path.
    argv: list[str]
    sources: dict[str, list[str]]  # These are the lines of code that is in no file, such as cells.
    result_files: dict[int, int]  # Each rank writes its result to the descriptor under its number.
    is_pool: bool = False  # The ranks wait for calls, and outlive each of them.
    in_notebook: bool = False  # The launcher's stdout then carries output/messages.py.


class RemoteStart(NamedTuple):
    """How a remote launcher has started this agent."""

    request: bytes  # This is the encoded LaunchRequest.
    lifeline: int  # This descriptor reaches its end when the remote launcher dies.


class JobDescription(NamedTuple):
    flags: list[tuple[str, str]]  # Each is an option's name and its text.
    words: list[str]  # These are the script and its arguments.
    folder: str  # The job's Unix sockets go here.
    caller: Caller | None
    remote_start: RemoteStart | None
    detach_channel: int | None  # With --detach, the command waits on this socket for the job's id.


def register_sources(sources: dict[str, list[str]]) -> None:
    """Let tracebacks and stacks show the caller's code that is in no file."""
    for name, lines in sources.items():
        # With no modification time, linecache never looks for the file.
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
        _registered.pop(name, None)
        _registered[name] = None
    while len(_registered) > max(_MOST_SOURCES, len(sources)):
        oldest = next(iter(_registered))
        del _registered[oldest]
        linecache.cache.pop(oldest, None)
