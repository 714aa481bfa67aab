"""Run jobs, take turns between the launchers, and print how they compare.

A job reports through files in its working folder. A file named `stamp-*` holds the
`time.monotonic()` of an event, and the file `result` holds any JSON value.
"""

import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from benchmarks.launchers import ENVIRON, Launcher

T = TypeVar("T")


class Run(NamedTuple):
    """What one job did. The times come from `time.monotonic()`, which all processes share."""

    began: float
    ended: float
    stamps: list[float]  # the times in the job's stamp files, in no particular order
    output_bytes: int  # of stdout and stderr together
    result: Any  # the content of the file `result`, or None if the job wrote none


def run(command: Sequence[str], *, fails: bool = False) -> Run:
    """Run a job in a new temporary folder, and read its output from a pipe.

    `fails` says whether the job is meant to fail. Raise RuntimeError if it does the opposite.
    """
    environ = ENVIRON | {"PATH": f"{Path(command[0]).parent}:{ENVIRON['PATH']}"}
    output_bytes = 0
    last_chunk = b""
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        with subprocess.Popen(
            command,
            cwd=folder,
            env=environ,
            bufsize=0,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            assert process.stdout
            while chunk := process.stdout.read(1 << 16):
                output_bytes += len(chunk)
                last_chunk = chunk
        ended = time.monotonic()

        if bool(process.returncode) != fails:
            last_output = last_chunk.decode(errors="replace")
            raise RuntimeError(f"{command} exited with {process.returncode}:\n{last_output}")
        stamps = [float(path.read_text()) for path in Path(folder).glob("stamp-*")]
        result = None
        result_file = Path(folder, "result")
        if result_file.exists():
            result = json.loads(result_file.read_text())
        return Run(began, ended, stamps, output_bytes, result)


def take_turns(
    launchers: Sequence[Launcher], measure: Callable[[Launcher], T], rounds: int
) -> dict[Launcher, list[T]]:
    """Measure each launcher once in each round, and return each launcher's measurements.

    The launchers alternate, so that a noisy period on the machine affects all of them.
    """
    # This extra round warms the caches, and does not count.
    for launcher in launchers:
        measure(launcher)
    samples: dict[Launcher, list[T]] = {launcher: [] for launcher in launchers}
    for _ in range(rounds):
        for launcher in launchers:
            samples[launcher].append(measure(launcher))
    return samples


def show(title: str, unit: str, samples: Mapping[Launcher, list[float]], target: str) -> None:
    """Print each launcher's median and range, and how oarlock compares with it.

    The first launcher in `samples` must be oarlock.
    """
    oarlock = next(iter(samples))
    ours = statistics.median(samples[oarlock])
    print(f"\n{title} ({unit}, median of {len(samples[oarlock])}; target: {target})")
    for launcher, values in samples.items():
        median = statistics.median(values)
        spread = f"({min(values):.0f} to {max(values):.0f})"
        ratio = ""
        if launcher is not oarlock:
            ratio = f"oarlock is {ours / median:.3g}x"
        print(f"  {launcher.name:<10} {median:7.0f} {spread:<18} {ratio}", flush=True)
