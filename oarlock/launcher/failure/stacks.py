"""Reads faulthandler's dumps, and writes them as tracebacks with equal ones merged."""

import linecache
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import oarlock
from oarlock.env.rank_id import name_ranks

_FRAME = r'  File "(.*)", line (\d+|\?+) in (.*)'
_THREAD = r"(Current thread|Thread|Stack) .*\(most recent call first\):"
_ESCAPE = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))"
_PACKAGE = os.path.dirname(os.path.abspath(oarlock.__file__))
# Where exactly a rank is inside these says nothing, and would keep equal stacks apart.
_OURS = tuple(
    f"{_PACKAGE}/{name}/" for name in ("fleet", "kernels", "rendezvous", "launcher/bootstrap")
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Thread(NamedTuple):
    frames: tuple[Frame, ...]  # the outermost first
    current: bool


def parse(dump: str) -> list[Thread]:
    """The main thread comes first."""
    threads: list[tuple[list[Frame], bool]] = []
    for line in dump.splitlines():
        if header := re.match(_THREAD, line):
            threads.append(([], header[1] != "Thread"))
        elif threads and (found := re.match(_FRAME, re.sub(_ESCAPE, _unescape, line))):
            threads[-1][0].append(Frame(found[1], int(found[2].strip("?") or 0), found[3]))
    return [Thread(_trimmed(frames[::-1]), current) for frames, current in reversed(threads)]


def _unescape(match: re.Match[str]) -> str:
    return chr(min(int(match[1] or match[2] or match[3], 16), 0x10FFFF))


def _trimmed(frames: list[Frame]) -> tuple[Frame, ...]:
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
    """Where a fatal signal struck; if that was in a native thread, where the main one stood."""
    threads = parse(dump)
    return next((t.frames for t in threads if t.current), threads[0].frames if threads else ())


def merge(dumps: Mapping[int, list[str]]) -> str:
    """Main threads first, and of those the odd one out first."""
    groups: dict[tuple[bool, tuple[Frame, ...]], set[int]] = defaultdict(set)
    silent = []
    for rank, texts in dumps.items():
        threads = [numbered for dump in texts for numbered in enumerate(parse(dump))]
        for position, thread in threads:
            # Trimming leaves nothing else of oarlock's own threads.
            if not position or not all(f.file.endswith("/threading.py") for f in thread.frames):
                groups[position > 0, thread.frames].add(rank)
        if not threads:
            silent.append(rank)
    ordered = sorted(groups.items(), key=lambda item: (item[0][0], len(item[1]), min(item[1])))
    parts = [
        f"{name_ranks(ranks)}{', another thread' if other else ''}:\n{render(frames)}"
        for (other, frames), ranks in ordered
    ]
    if silent:
        parts.append(
            f"{name_ranks(silent)}: no stack (not Python, suspended, or stuck in the kernel)"
        )
    return "\n".join(parts)
