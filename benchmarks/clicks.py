"""Train a click model from files of Criteo's shape, with one script on oarlock and on Paddle."""

import os
import tempfile
from typing import Any

from benchmarks.harness import run, show
from benchmarks.launchers import OARLOCK, PADDLE, PROGRAMS, Launcher, install

CORES = len(os.sched_getaffinity(0))
SCRIPT = "click_training.py"


def in_one_process(launcher: Launcher, *args: object) -> Any:
    """Train on all cores: Paddle with a thread on each, and oarlock with its BLAS's threads."""
    python, *script = launcher.python(SCRIPT, *args)
    if launcher is PADDLE:
        return run([python, *script]).result
    return run(["env", f"OMP_NUM_THREADS={CORES}", python, "-m", "oarlock.compat", *script]).result


def with_servers(*args: str) -> Any:
    oarlock = str(install(OARLOCK.packages) / "oarlock")
    flags = ["--device=cpu", "--server-num=2", "--trainer-num=2", "-m", "oarlock.compat"]
    return run([oarlock, "launch", *flags, str(PROGRAMS / SCRIPT), *args]).result


def speed() -> None:
    results: dict[Launcher, list[Any]] = {OARLOCK: [], PADDLE: []}
    with tempfile.TemporaryDirectory() as folder:
        run(OARLOCK.python("click_data.py", folder, CORES, 25_000, "raw"))
        for _ in range(3):  # A run is long enough to need no round that warms the caches.
            for launcher, runs in results.items():
                runs.append(in_one_process(launcher, "speed", folder, CORES))
    for key, title, target in [
        ("queue", "A click model in one process, through a pipe command", "at least 1x"),
        ("memory", "The same from memory", "at least 1x"),
        ("reading", "Reading alone, into memory", "more than training"),
    ]:
        rates = {launcher: [each[key] for each in runs] for launcher, runs in results.items()}
        show(title, "samples/s", rates, target)


def quality() -> None:
    print("\nThe AUC after one pass (target: 2 trainers within 0.005 of one process)")
    with tempfile.TemporaryDirectory() as folder:
        run(OARLOCK.python("click_data.py", folder, 9, 40_000, "slots"))
        alone = in_one_process(OARLOCK, "auc", folder)
        print(f"  one process {alone:.4f}", flush=True)
        for mode in "sync", "async", "geo":
            auc = with_servers("auc", folder, mode)
            print(f"  {mode:<11} {auc:.4f} ({auc - alone:+.4f})", flush=True)
