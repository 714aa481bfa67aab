"""Measure what it costs to record a job, and to list many records."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import run, show, take_turns
from benchmarks.launchers import ENVIRON, OARLOCK, VENVS, Launcher, install
from benchmarks.output import megabytes_per_second
from benchmarks.startup import time_for_empty_job

UNRECORDED = replace(OARLOCK, name="no record", command_line=f"{OARLOCK.command_line} --no-record")
STATE = Path(ENVIRON["OARLOCK_STATE_DIR"])


def cost() -> None:
    shutil.rmtree(STATE, ignore_errors=True)
    run(OARLOCK.command(8, "empty.py"))
    (record,) = STATE.glob("jobs/*")
    folders = {}
    for count in 1000, 10:
        state = VENVS / f"state-{count}"
        fill(state, record, count)
        folders[replace(OARLOCK, name=f"{count} jobs")] = state
    # With so many records, each new job must also remove the oldest, as it does in daily use.
    fill(STATE, next((VENVS / "state-10").glob("jobs/*")), 1000)

    samples = take_turns([OARLOCK, UNRECORDED], time_for_empty_job, rounds=41)
    show("An empty job of 2 ranks", "ms", samples, "at most 1.1x")
    samples = take_turns([OARLOCK, UNRECORDED], megabytes_per_second, rounds=21)
    show("Output of 2 ranks in 100-byte lines, into a pipe", "MB/s", samples, "at least 0.8x")

    def time_to_list(launcher: Launcher) -> float:
        oarlock = install(launcher.packages) / "oarlock"
        job = run(["env", f"OARLOCK_STATE_DIR={folders[launcher]}", str(oarlock), "ps", "--all"])
        return 1000 * (job.ended - job.began)

    samples = take_turns(list(folders), time_to_list, rounds=21)
    show("oarlock ps --all, with records of 8 ranks each", "ms", samples, "at most 2x")
    for state in STATE, *folders.values():
        shutil.rmtree(state)


def fill(state: Path, record: Path, count: int) -> None:
    """Make a folder of so many copies of a record, each of which is a job of its own."""
    shutil.rmtree(state, ignore_errors=True)
    text = (record / "events.jsonl").read_text()
    instance = json.loads(text.partition("\n")[0])["instance"]
    for number in range(count):
        copy = state / "jobs" / f"20200101T000000.{number:06}-{number:08x}"
        shutil.copytree(record, copy)
        (copy / "events.jsonl").write_text(text.replace(instance, f"copy {number:04}"))
