"""Runs a short trial of each kind that is cheap, and tests the driver. `make soak` is the soak."""

import signal
import sys

import pytest
from harness import ROOT, wait_until
from soak import results

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]


def start(sandbox, *flags):
    command = [sys.executable, "-m", "soak", "--folder=results", "--workers=1", *flags]
    return sandbox.popen(command, env={"PYTHONPATH": str(ROOT / "tests")})


def read(sandbox):
    return results.read(sandbox.folder / "results")


@pytest.mark.parametrize(
    ("kind", "seed", "losses"),
    [
        ("restarts", 1, 3),
        ("recovery", 1, 5),
        ("pools", 1, 6),
        ("servers", 1, 1),
        ("endurance", 1, 1),
        pytest.param("mpi", 1, 3, marks=pytest.mark.slow),
        pytest.param("pytorch", 1, 3, marks=pytest.mark.slow),
        pytest.param("network-recovery", 1, 2, marks=pytest.mark.slow),
    ],
)
def test_a_short_trial(sandbox, kind, seed, losses):
    job = start(sandbox, f"--kind={kind}", f"--seeds={seed}", f"--most-losses={losses}").finish(0)
    result = read(sandbox)[seed]
    if result.skipped:
        pytest.skip(result.skipped)
    assert result.faults or kind == "endurance"
    assert job.out.endswith(f"{len(result.faults)} faults in 1 trials, 0 violations\n")


def test_a_part_is_stopped_and_resumed_and_a_violation_is_kept(sandbox):
    flags = "--kind=restarts", "--most-losses=0", "--seeds=1:3"
    job = start(sandbox, *flags)
    wait_until(lambda: read(sandbox), "the first trial has ended")
    job.signal(signal.SIGTERM).finish(0)
    first = read(sandbox)[1]
    start(sandbox, *flags).finish(0)
    assert read(sandbox)[1] == first
    assert list(read(sandbox)) == [1, 2]
