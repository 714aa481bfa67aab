"""Takes turns between launchers, so that a noisy spell hits them all, and prints the ratios."""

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
    began: float  # time.monotonic(), which all processes of a host share
    ended: float
    stamps: list[float]  # the times that the ranks noted
    output_bytes: int
    result: Any  # from the JSON file of that name, if a rank wrote one


def run(command: Sequence[str], *, fails: bool = False) -> Run:
    """Runs in a fresh folder, where ranks may leave stamp files. The output goes to a pipe."""
    with tempfile.TemporaryDirectory() as folder:
        environ = ENVIRON | {"PATH": f"{Path(command[0]).parent}:{ENVIRON['PATH']}"}
        began, size, last = time.monotonic(), 0, b""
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
            while data := process.stdout.read(1 << 16):
                size, last = size + len(data), data
        ended = time.monotonic()
        if bool(process.returncode) != fails:
            raise RuntimeError(
                f"{command} exited with {process.returncode}:\n{last.decode(errors='replace')}"
            )
        stamps = [float(path.read_text()) for path in Path(folder).glob("stamp-*")]
        result = Path(folder, "result")
        return Run(began, ended, stamps, size, result.exists() and json.loads(result.read_text()))


def race(
    launchers: Sequence[Launcher], measure: Callable[[Launcher], T], rounds: int
) -> dict[Launcher, list[T]]:
    samples: dict[Launcher, list[T]] = {launcher: [] for launcher in launchers}
    for _ in range(1 + rounds):
        for launcher in launchers:
            samples[launcher].append(measure(launcher))
    return {launcher: values[1:] for launcher, values in samples.items()}  # the first warms caches


def show(title: str, unit: str, samples: Mapping[Launcher, list[float]], target: str) -> None:
    """The first launcher is oarlock."""
    first = next(iter(samples))
    ours = statistics.median(samples[first])
    print(f"\n{title} ({unit}, median of {len(samples[first])}; target: {target})")
    for launcher, values in samples.items():
        median = statistics.median(values)
        spread = f"({min(values):.0f} to {max(values):.0f})"
        ratio = "" if launcher is first else f"oarlock is {ours / median:.3g}x"
        print(f"  {launcher.name:<10} {median:7.0f} {spread:<18} {ratio}", flush=True)
