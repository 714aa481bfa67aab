"""Prints what a job's ranks have printed, for `oarlock logs`.

The ranks' lines go to stdout, and oarlock's own messages go to stderr, as they did when it ran.
"""

import re
import sys
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator

from oarlock.env import values
from oarlock.env.rank_id import RankId, name_ranks
from oarlock.errors import SettingError
from oarlock.launcher.failure import report
from oarlock.records.events import Entry
from oarlock.records.jobs import RecordedJob
from oarlock.records.transcript import Cut, Happening, Item, Lines, Transcript
from oarlock.text import printable, size_in_bytes
from oarlock.views import wording

_SHORTEST_PAUSE = 0.1  # Nothing tells of a change to a file on NFS, so --follow looks this often.
_PAUSE_FACTOR = 5  # If looking is slow, it waits so many times as long as that took.

# This matches a colour, which is harmless, or else any other control character but a tab or a
# line's end. Those could rewrite the screen, or make a terminal type into the shell.
_CONTROL = re.compile(rb"(\x1b\[[0-9;:]*m)|[\x00-\x08\x0b-\x1f\x7f]|\xc2[\x80-\x9f]")
_RESET_STYLE = b"\x1b[0m"


def parse_ranks(text: str | None) -> set[int] | None:
    """Read the text of --rank, in which a server is named by its tag, such as s0."""
    if text is None:
        return None
    ranks: set[int] = set()
    try:
        for word in values.words(text):
            if word.startswith("s"):
                ranks |= {RankId("server", index).number for index in values.ranks(word[1:])}
            else:
                ranks |= values.ranks(word)
    except SettingError as error:
        raise error.within(f"--rank {text!r}") from None
    return ranks


def show(
    job: RecordedJob,
    *,
    ranks: Collection[int] | None,
    tail: int | None,
    follow: bool,
    timestamps: bool,
) -> None:
    """Print the output of some `ranks`, or of all. With `follow`, go on until the job ends."""
    if ranks:
        _check_ranks(job, ranks, follow)
    printer = _Printer(has_tags=ranks is None or len(ranks) > 1, has_times=timestamps)
    transcript = Transcript()
    items: Iterable[Item] = _of_ranks(transcript.read_on(job), ranks)
    if tail is not None:
        items = _last_lines(items, tail)
    printer.print_all(items)
    pause = _SHORTEST_PAUSE
    while follow and job.latest.status == "running":
        time.sleep(pause)
        began = time.monotonic()
        # The status is read first, so that all of an ended job's output is there to be read.
        job = job.reopened()
        pause = max(_SHORTEST_PAUSE, _PAUSE_FACTOR * (time.monotonic() - began))
        printer.print_all(_of_ranks(transcript.read_on(job), ranks))
    if job.latest.status not in ("running", "succeeded"):
        printer.say(job.latest.ended, wording.outcome(job))


def _check_ranks(job: RecordedJob, ranks: Collection[int], follow: bool) -> None:
    attempts = job.attempts()
    known = {rank for attempt in attempts for rank in attempt.ranks}
    if not known.isdisjoint(ranks) or not attempts:
        return
    is_complete = len(attempts[-1].ranks) == attempts[-1].size
    if job.latest.status == "running" and follow and not is_complete:
        return  # The rank may be about to start.
    problem = f"job {printable(job.latest.job_id)} has no record of {name_ranks(ranks)}"
    if not known:
        raise SettingError(problem, "none of its ranks has started")
    if not is_complete and len(attempts[-1].hosts) > 1:
        raise SettingError(problem, "each host's launcher records its own ranks, so ask there")
    raise SettingError(problem, f"it has {name_ranks(known)}")


def _of_ranks(items: Iterable[Item], ranks: Collection[int] | None) -> Iterator[Item]:
    for item in items:
        if isinstance(item, Happening):
            if _message(item.entry):
                yield item
        elif ranks is None or item.rank in ranks:
            yield item


def _last_lines(items: Iterable[Item], count: int) -> list[Item]:
    """Keep the last `count` lines of the ranks, and the messages that come after the first."""
    kept: deque[tuple[Item, int]] = deque()
    total = 0
    for item in items:
        lines = 0
        if isinstance(item, Lines):
            lines = item.data.count(b"\n")
        kept.append((item, lines))
        total += lines
        while kept and total - kept[0][1] >= count:
            total -= kept.popleft()[1]
    result = [item for item, _ in kept]
    if total > count:
        first = result[0]
        assert isinstance(first, Lines)
        result[0] = first._replace(data=first.data.split(b"\n", total - count)[-1])
    return result


def _message(entry: Entry) -> str:
    """Return what oarlock says of an event, which for most is nothing."""
    if entry["event"] == "notice":
        return str(entry["text"])
    if entry["event"] == "recovered":
        return report.describe_recovery(entry["step"], entry["seconds"])
    if entry["event"] != "restart":
        return ""
    kept, fallback = entry["kept"], entry["fallback"]
    if entry["failure"] is None:
        return report.describe_regroup(entry["regroup"], kept, fallback)
    restart, replaced = entry["restart"], entry["replaced"]
    result = report.describe_restart(restart, entry["max_restarts"], kept, replaced, fallback)
    return f"{entry['failure']['summary']}; {result}"


class _Printer:
    def __init__(self, has_tags: bool, has_times: bool) -> None:
        self._has_tags = has_tags
        self._has_times = has_times
        self._is_terminal = sys.stdout.isatty()

    def print_all(self, items: Iterable[Item]) -> None:
        for item in items:
            match item:
                case Lines(when, rank, data):
                    self._print_lines(when, rank, data)
                case Cut(when, rank, size):
                    note = f"--- oarlock: {size_in_bytes(size)} of output was cut here ---\n"
                    self._print_lines(when, rank, note.encode())
                case Happening(when, entry):
                    self.say(when, _message(entry))
        sys.stdout.flush()

    def say(self, when: float | None, message: str) -> None:
        sys.stdout.flush()  # The two streams often lead to one place.
        text = "\n".join(map(printable, message.splitlines()))
        print(f"{self._time(when)}oarlock: {text}", file=sys.stderr)

    def _print_lines(self, when: float, rank: int, data: bytes) -> None:
        prefix = self._time(when).encode()
        if self._has_tags:
            prefix += f"[{RankId.from_number(rank).tag}] ".encode()
        if self._is_terminal:
            data = _CONTROL.sub(_escape, data.replace(b"\r\n", b"\n"))
        sys.stdout.buffer.write(prefix + data[:-1].replace(b"\n", b"\n" + prefix) + b"\n")
        if self._is_terminal and b"\x1b" in data:
            sys.stdout.buffer.write(_RESET_STYLE)

    def _time(self, when: float | None) -> str:
        if not self._has_times or when is None:
            return ""
        return wording.iso_time(when) + " "


def _escape(match: re.Match[bytes]) -> bytes:
    return match[1] or printable(match[0].decode()).encode()
