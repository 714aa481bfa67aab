"""Runs a short trial of each kind, and tests the driver. `make soak` is the soak."""

import signal
import sys

import psutil
import pytest
from harness import ROOT, wait_until
from soak import results

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

ENVIRON = {"PYTHONPATH": str(ROOT / "tests")}


def read(sandbox):
    return results.read(sandbox.folder / "results")


# The first seeds give jobs of two ranks, in which no bystander can be late for a short timeout.
@pytest.mark.parametrize(
    ("kind", "seed", "losses"),
    [
        ("restarts", 25, 3),
        ("recovery", 19, 5),
        ("pools", 6, 6),
        ("servers", 17, 1),
        pytest.param("elastic", 2, 5, marks=pytest.mark.slow),
        pytest.param("endurance", 1, 1, marks=pytest.mark.slow),
        pytest.param("mpi", 1, 3, marks=pytest.mark.slow),
        pytest.param("pytorch", 1, 3, marks=pytest.mark.slow),
        pytest.param("network-recovery", 1, 2, marks=pytest.mark.slow),
    ],
)
def test_a_short_trial(sandbox, kind, seed, losses):
    flags = "--folder=results", f"--kind={kind}", f"--seeds={seed}", f"--most-losses={losses}"
    job = sandbox.popen([sys.executable, "-m", "soak", *flags], env=ENVIRON).finish(0)
    result = read(sandbox)[seed]
    if result.skipped:
        pytest.skip(result.skipped)
    assert result.faults or kind == "endurance"
    assert job.out.endswith(f"{len(result.faults)} faults in 1 trials, 0 violations\n")


def test_a_part_is_stopped_and_resumed_and_a_violation_is_kept(sandbox):
    source = """
        from soak import __main__, trial, trials
        home = os.getcwd()
        class MadeUp(trial.Trial):
            def run(self):
                with self.fault("harmless"):
                    pass
                if self.result.seed == 2:
                    with self.fault("harmful"):
                        self.launchers = [self.sandbox.popen(["sh", "-c", "echo up; sleep 1000"])]
                        self.launchers[0].expect("up")
                        if not os.path.exists(f"{home}/pid"):
                            open(f"{home}/pid", "w").write(str(self.launchers[0].pid))
                            forever()
                        with self.deadline.within(0):
                            self.check_nothing_is_left()
        trials.KINDS["restarts"] = MadeUp
        sys.argv[1:] = "--folder=results", "--workers=1", "--kind=restarts", "--seeds=1:9", "--faults=3"
        __main__.main()
    """
    job = sandbox.python(source, env=ENVIRON)
    pid = sandbox.folder / "pid"
    wait_until(lambda: pid.exists() and pid.read_text(), "the second trial has a job")
    job.signal(signal.SIGTERM).finish(0)
    assert list(read(sandbox)) == [1]
    assert not psutil.pid_exists(int(pid.read_text()))

    job = sandbox.python(source, env=ENVIRON).finish(1)
    assert "seed 2: harmful in restarts (): Late" in job.out
    assert job.out.endswith("3 faults in 3 trials, 1 violations\n")
    assert (sandbox.folder / "results/seed-2/launcher-0.out").read_text() == "up\n"
