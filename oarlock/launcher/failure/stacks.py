"""Reads faulthandler's dumps, and writes them as tracebacks with equal ones merged."""

import linecache
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from oarlock.env.rank_id import name_ranks
from oarlock.launcher.failure.idle import is_idle
from oarlock.text import counted

_FRAME = r'  File "(.*)", line (\d+|\?+) in (.*)'
_THREAD = r"(Current thread|Thread|Stack) .*\(most recent call first\):"
_ESCAPE = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))"
_PACKAGE = os.path.abspath(os.path.join(__file__, "../../.."))
# Where exactly a rank is inside these folders tells a user nothing, and would keep equal stacks
# from being merged.
_OURS = tuple(
    f"{_PACKAGE}/{name}/"
    for name in ("fleet", "kernels", "recovery", "rendezvous", "launcher/bootstrap")
)
_CALLS_THE_USER = tuple(
    f"{_PACKAGE}/{name}"
    for name in ("launcher/spawn/", "notebook/", "pool/", "recovery/api.py", "recovery/steps.py")
)
_MOST_PIDS = 3  # More children than this are only counted.

_Owner = TypeVar("_Owner", int, "_Child")


class ChildDump(NamedTuple):
    """The stacks of a Python process that descends from a rank's script."""

    pid: int
    forked_at: list[int]  # These are the lines of its parent's frames then, outermost first.
    text: str  # This is empty if it has not answered.


# Each rank has a dump for each of its scripts, and one for each of their descendants.
Dumps = dict[int, list[str | ChildDump]]


class Frame(NamedTuple):
    file: str
    line: int
    function: str


Frames = tuple[Frame, ...]


class Thread(NamedTuple):
    frames: Frames  # The outermost frame comes first.
    current: bool  # The signal that caused the dump struck this thread.


def parse(dump: str, forked_at: Sequence[int] = ()) -> list[Thread]:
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
    if threads:
        _drop_inherited(threads[-1][0], forked_at)
    return [Thread(_trimmed(frames[::-1]), current) for frames, current in reversed(threads)]


def _drop_inherited(innermost_first: list[Frame], forked_at: Sequence[int]) -> None:
    """Remove a forked child's outer frames, as far as they stand where they did in its parent."""
    for line in forked_at:
        if len(innermost_first) < 2 or innermost_first[-1].line != line:
            return
        innermost_first.pop()


def _unescape(match: re.Match[str]) -> str:
    """faulthandler writes every character beyond ASCII as an escape sequence."""
    return chr(min(int(match[1] or match[2] or match[3], 16), 0x10FFFF))


def _trimmed(frames: list[Frame]) -> Frames:
    """Leave out oarlock's own frames, both around the user's code and below it."""
    frames = [frame for frame in frames if not frame.file.startswith(_CALLS_THE_USER)]
    for depth, frame in enumerate(frames):
        if frame.function == "catch_up_and_shut_down":  # the bootstrap calls on into `threading`
            return _trimmed(frames[depth + 1 :])
        # The bootstrap's handler comes first if the user's function is written in C.
        if frame.file.startswith(_OURS) and (depth or frame.function == "send_stacks"):
            return tuple(frames[:depth])
    return tuple(frames)


def render(frames: Frames) -> str:
    lines = []
    for file, line, function in frames:
        lines.append(f'  File "{file}", line {line}, in {function}')
        if source := linecache.getline(file, line).strip():
            lines.append(f"    {source}")
    return "\n".join(lines) or "  (no Python code is running)"


def crash_site(dump: str) -> Frames:
    """Return where a fatal signal struck; for a native thread, where the main thread stood."""
    threads = parse(dump)
    for thread in threads:
        if thread.current:
            return thread.frames
    if threads:
        return threads[0].frames
    return ()


def merge(dumps: Dumps) -> str:
    """Write each different stack once, under the ranks or the children that have it.

    The ranks' main threads come first, and among them the stack that the fewest ranks share, since
    that is usually the one to look at. Children follow their ranks, and what is idle is counted.
    """
    stacks = _Stacks()
    for rank, processes in dumps.items():
        for process in processes:
            if isinstance(process, ChildDump):
                stacks.add_child(rank, process)
            else:
                stacks.add_script(rank, process)
    parts = stacks.describe()
    if silent := set(dumps).difference(*stacks.main_threads.values()):
        reason = "not Python, suspended, or stuck in the kernel"
        parts.append(f"{name_ranks(silent)}: no stack ({reason})")
    if stacks.silent_children:
        reason = "started as a new program, suspended, or stuck in the kernel"
        parts.append(f"{_name_children(stacks.silent_children)}: no stack ({reason})")
    idle = []
    if stacks.idle_children:
        idle.append(_name_children(stacks.idle_children, with_pids=False))
    if stacks.idle_threads:
        idle.append(counted(stacks.idle_threads, "helper thread"))
    if idle:
        parts.append(f"waiting for work: {', and '.join(idle)}")
    return "\n".join(parts)


class _Child(NamedTuple):
    rank: int
    pid: int


class _Stacks:
    """Sorts threads by their stacks, and remembers which ranks or children have each."""

    def __init__(self) -> None:
        self.main_threads: dict[Frames, set[int]] = defaultdict(set)
        self.other_threads: dict[Frames, set[int]] = defaultdict(set)
        self.childrens_main_threads: dict[Frames, set[_Child]] = defaultdict(set)
        self.childrens_other_threads: dict[Frames, set[_Child]] = defaultdict(set)
        self.silent_children: set[_Child] = set()
        self.idle_children: set[_Child] = set()
        self.idle_threads = 0

    def add_script(self, rank: int, dump: str) -> None:
        threads = parse(dump)
        if threads:
            self.main_threads[threads[0].frames].add(rank)
        for frames in self._busy(threads[1:]):
            self.other_threads[frames].add(rank)

    def add_child(self, rank: int, dump: ChildDump) -> None:
        child = _Child(rank, dump.pid)
        threads = parse(dump.text, dump.forked_at)
        if not threads:
            self.silent_children.add(child)
        elif is_idle(threads[0].frames):
            self.idle_children.add(child)
        else:
            self.childrens_main_threads[_from_target(threads[0].frames)].add(child)
        for frames in self._busy(threads[1:]):
            self.childrens_other_threads[frames].add(child)

    def describe(self) -> list[str]:
        parts = []
        shown: set[int] = set()
        children = _rarest_first(self.childrens_main_threads)
        for frames, ranks in _rarest_first(self.main_threads):
            parts.append(f"{name_ranks(ranks)}:\n{render(frames)}")
            shown |= ranks
            theirs = [each for each in children if all(child.rank in shown for child in each[1])]
            children = [each for each in children if each not in theirs]
            parts += _describe_children(theirs, "")
        parts += _describe_children(children, "")  # Their ranks have not answered.
        for frames, ranks in _rarest_first(self.other_threads):
            parts.append(f"{name_ranks(ranks)}, another thread:\n{render(frames)}")
        others = _rarest_first(self.childrens_other_threads)
        return parts + _describe_children(others, ", another thread")

    def _busy(self, threads: list[Thread]) -> list[Frames]:
        """Return the stacks of those threads that are worth showing, and count the idle ones."""
        stacks = [thread.frames for thread in threads if not _is_our_own(thread)]
        busy = [frames for frames in stacks if not is_idle(frames)]
        self.idle_threads += len(stacks) - len(busy)
        return busy


def _is_our_own(thread: Thread) -> bool:
    """Trimming leaves nothing of oarlock's own threads but the frames that start them."""
    if thread.frames and thread.frames[0].file.startswith(_OURS):  # `threading` did not start it.
        return True
    return all(frame.file.endswith("/threading.py") for frame in thread.frames)


def _from_target(frames: Frames) -> Frames:
    """Leave out the frames through which multiprocessing has called a child's function."""
    for depth in range(len(frames) - 1, 0, -1):
        file, _, function = frames[depth - 1]
        if file.endswith("/multiprocessing/process.py") and function in ("run", "_bootstrap"):
            return frames[depth:]
    return frames


def _rarest_first(groups: Mapping[Frames, set[_Owner]]) -> list[tuple[Frames, set[_Owner]]]:
    return sorted(groups.items(), key=lambda group: (len(group[1]), min(group[1])))


def _describe_children(groups: list[tuple[Frames, set[_Child]]], suffix: str) -> list[str]:
    return [f"{_name_children(children)}{suffix}:\n{render(frames)}" for frames, children in groups]


def _name_children(children: set[_Child], with_pids: bool = True) -> str:
    ranks = name_ranks(child.rank for child in children)
    name = f"{counted(len(children), 'child', 'children')} of {ranks}"
    if not with_pids or len(children) > _MOST_PIDS:
        return name
    return f"{name} (pid {', '.join(str(child.pid) for child in sorted(children))})"
