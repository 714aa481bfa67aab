"""Train a click model from files of Criteo's shape, with one script on oarlock and on Paddle."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from benchmarks.harness import run, show, take_turns
from benchmarks.launchers import OARLOCK, PADDLE, PROGRAMS, Launcher, install

CORES = len(os.sched_getaffinity(0))
SCRIPT = "click_training.py"
LINES = 40_000  # in each file


class Result(NamedTuple):
    rate: float  # samples a second
    loading: float  # the same for loading a dataset into memory
    auc: float  # on samples that were not trained on


@contextlib.contextmanager
def generated_data(files: int) -> Iterator[str]:
    """Yield a folder with so many files to train on, and one more to test on."""
    with tempfile.TemporaryDirectory() as folder:
        run(OARLOCK.python("click_data.py", folder, files + 1, LINES))
        yield folder


def in_one_process(folder: str, dataset: str, launcher: Launcher) -> Result:
    """Train on all cores: Paddle with a thread on each, and oarlock with its BLAS's threads."""
    python, *script = launcher.python(SCRIPT, folder, dataset, CORES)
    if launcher is PADDLE:
        return Result(**run([python, *script]).result)
    command = ["env", f"OMP_NUM_THREADS={CORES}", python, "-m", "oarlock.compat", *script]
    return Result(**run(command).result)


def with_servers(folder: str, mode: str) -> Result:
    oarlock = str(install(OARLOCK.packages) / "oarlock")
    flags = ["--device=cpu", "--server-num=2", "--trainer-num=2", "-m", "oarlock.compat"]
    command = [oarlock, "launch", *flags, str(PROGRAMS / SCRIPT), folder, "queue", "1", mode]
    return Result(**run(command).result)


def speed() -> None:
    with generated_data(files=CORES) as folder:
        for dataset, source in ("queue", "through a pipe command"), ("memory", "from memory"):
            results = take_turns([OARLOCK, PADDLE], partial(in_one_process, folder, dataset), 3)
            rates = {launcher: [each.rate for each in runs] for launcher, runs in results.items()}
            show(f"A click model in one process, {source}", "samples/s", rates, "at least 1x")
        rates = {launcher: [each.loading for each in runs] for launcher, runs in results.items()}
        show("Reading alone, into memory", "samples/s", rates, "more than training")


def quality() -> None:
    print("\nThe AUC after one pass (target: 2 trainers within 0.005 of one process)")
    with generated_data(files=8) as folder:
        alone = in_one_process(folder, "queue", OARLOCK)
        print(f"  one process {alone.auc:.4f}, {alone.rate:.0f} samples/s", flush=True)
        for mode in "sync", "async", "geo":
            rate, _, auc = with_servers(folder, mode)
            print(
                f"  {mode:<11} {auc:.4f}, {rate:.0f} samples/s: {auc - alone.auc:+.4f}", flush=True
            )
