"""Puts a recorded job's facts into words, in the same way for every command that shows them."""

import datetime
import os
import shlex
import time
from collections.abc import Sequence

from oarlock.env.settings import FLAGS
from oarlock.records.jobs import RecordedJob
from oarlock.text import printable


def headline(job: RecordedJob) -> str:
    """Say how a job stands, as in 'job a1b2c3 failed with exit code 1'."""
    latest = job.latest
    state = {
        "running": "is running",
        "succeeded": "succeeded",
        "failed": f"failed with exit code {latest.exit_code}",
        "stopped": f"was stopped with exit code {latest.exit_code}",
        "lost": "was lost",
    }[latest.status]
    return f"job {printable(latest.job_id)} {state}"


def outcome(job: RecordedJob) -> str:
    """Say in one line how a job has ended and why, if it has not succeeded."""
    return f"{headline(job)}: {printable(job.cause)}"


def iso_time(when: float) -> str:
    """Write a time as in '2026-12-30T14:15:58.123+01:00'."""
    return datetime.datetime.fromtimestamp(when).astimezone().isoformat(timespec="milliseconds")


def local_time(when: float, with_zone: bool = False) -> str:
    layout = "%Y-%m-%d %H:%M:%S"
    if with_zone:
        layout += " %Z"
    return time.strftime(layout, time.localtime(when))


def short_command(command: Sequence[str]) -> str:
    """Write a command without the folder of its program, which is usually that of Python."""
    program, *args = command
    return printable(f"{os.path.basename(program)} {shlex.join(args)}".rstrip())


def full_command(command: Sequence[str]) -> str:
    if len(command) == 1:  # It may be a title, such as "spawn(train)".
        return printable(command[0])
    return printable(shlex.join(command))


def options(given: Sequence[Sequence[str]]) -> str:
    """Write a job's options, each a name and its text, as they would be typed."""
    words = []
    # spawn() passes some options again once it has settled their values.
    for name, text in dict.fromkeys(map(tuple, given)):
        option = FLAGS.get(name)
        if option is None:  # Another release has written the record.
            words += [f"--{name}", text]
        elif option.metavar is not None:
            words += [option.short or option.flag, text]
        elif text.lower() != "false":
            words.append(option.short or option.flag)
    return printable(shlex.join(words))
