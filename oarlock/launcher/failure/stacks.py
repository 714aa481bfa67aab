"""Reads faulthandler's dumps, and writes them as tracebacks with equal ones merged."""

import linecache
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from oarlock.env.rank_id import name_ranks

_FRAME = r'  File "(.*)", line (\d+|\?+) in (.*)'
_THREAD = r"(Current thread|Thread|Stack) .*\(most recent call first\):"
_ESCAPE = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))"
_PACKAGE = os.path.abspath(os.path.join(__file__, "../../.."))
# Where exactly a rank is inside these folders tells a user nothing, and would keep equal stacks
# from being merged.
_OURS = tuple(
    f"{_PACKAGE}/{name}/" for name in ("fleet", "kernels", "rendezvous", "launcher/bootstrap")
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Thread(NamedTuple):
    frames: tuple[Frame, ...]  # The outermost frame comes first.
    current: bool  # The signal that caused the dump struck this thread.


def parse(dump: str) -> list[Thread]:
    """Return the threads in a dump, with the main thread first."""
    # faulthandler lists the main thread last, and in each thread the innermost frame first.
    threads: list[tuple[list[Frame], bool]] = []
    for line in dump.splitlines():
        header = re.match(_THREAD, line)
        found = re.match(_FRAME, re.sub(_ESCAPE, _unescape, line))
        if header:
            threads.append(([], header[1] != "Thread"))
        elif found and threads:
            frames, _ = threads[-1]
            frames.append(Frame(found[1], int(found[2].strip("?") or 0), found[3]))
    return [Thread(_trimmed(frames[::-1]), current) for frames, current in reversed(threads)]


def _unescape(match: re.Match[str]) -> str:
    """faulthandler writes every character beyond ASCII as an escape sequence."""
    return chr(min(int(match[1] or match[2] or match[3], 16), 0x10FFFF))


def _trimmed(frames: list[Frame]) -> tuple[Frame, ...]:
    """Leave out oarlock's own frames, both around the user's code and below it."""
    frames = [frame for frame in frames if not frame.file.startswith(f"{_PACKAGE}/launcher/spawn/")]
    for depth, frame in enumerate(frames):
        if frame.function == "catch_up_and_shut_down":  # the bootstrap calls on into `threading`
            return _trimmed(frames[depth + 1 :])
        if depth and frame.file.startswith(_OURS):
            return tuple(frames[:depth])
    return tuple(frames)


def render(frames: tuple[Frame, ...]) -> str:
    lines = []
    for file, line, function in frames:
        lines.append(f'  File "{file}", line {line}, in {function}')
        if source := linecache.getline(file, line).strip():
            lines.append(f"    {source}")
    return "\n".join(lines) or "  (no Python code is running)"


def crash_site(dump: str) -> tuple[Frame, ...]:
    """Return where a fatal signal struck; for a native thread, where the main thread stood."""
    threads = parse(dump)
    for thread in threads:
        if thread.current:
            return thread.frames
    if threads:
        return threads[0].frames
    return ()


def merge(dumps: Mapping[int, list[str]]) -> str:
    """Write each different stack once, under the ranks that have it.

    `dumps` has a dump for each Python process of each rank. Main threads come first, and among
    them the stack that the fewest ranks share, since that is usually the one to look at.
    """
    main_threads: dict[tuple[Frame, ...], set[int]] = defaultdict(set)
    other_threads: dict[tuple[Frame, ...], set[int]] = defaultdict(set)
    silent = set(dumps)
    for rank, texts in dumps.items():
        for threads in filter(None, map(parse, texts)):
            silent.discard(rank)
            main_threads[threads[0].frames].add(rank)
            for thread in threads[1:]:
                if not _is_our_own(thread):
                    other_threads[thread.frames].add(rank)
    parts = _render_groups(main_threads, "") + _render_groups(other_threads, ", another thread")
    if silent:
        reason = "not Python, suspended, or stuck in the kernel"
        parts.append(f"{name_ranks(silent)}: no stack ({reason})")
    return "\n".join(parts)


def _is_our_own(thread: Thread) -> bool:
    """Trimming leaves nothing of oarlock's own threads but the frames that start any thread."""
    return all(frame.file.endswith("/threading.py") for frame in thread.frames)


def _render_groups(groups: Mapping[tuple[Frame, ...], set[int]], suffix: str) -> list[str]:
    ordered = sorted(groups, key=lambda frames: (len(groups[frames]), min(groups[frames])))
    return [f"{name_ranks(groups[frames])}{suffix}:\n{render(frames)}" for frames in ordered]
