"""Run mpi4py's own tests under each MPI's launcher and under oarlock, and compare.

Usage: mpi_suite.py [-n RANKS] [--mpi NAME] [-- ARGUMENTS FOR MPI4PY'S test/main.py]

A test that passes under the MPI's launcher must pass under oarlock, unless NOT_SERVED has it. Such
a test must end by itself, so each of those runs in a job of its own. A skip is no pass.
"""

import argparse
import json
import os
import re
import runpy
import subprocess
import sys
import tarfile
import tempfile
import unittest
from collections import Counter
from pathlib import Path

BUILD = Path(__file__).parent.parent / "build/mpi-suite"
SECONDS_PER_JOB = 1800
SECONDS_TO_REFUSE = 60
# A rank that waits must give up its core, or the tests would crawl on a machine that is shared.
YIELDING = {
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    "I_MPI_SPIN_COUNT": "1",
    "I_MPI_THREAD_YIELD": "2",
    "I_MPI_PIN": "0",
}
# One test stands for all of test_spawn.py, whose others would be refused at the same call.
NOT_SERVED = (
    "test_spawn.TestSpawnSingleWorld.testCommSpawn",
    "test_dynproc.TestDPM.testNamePublishing",
    "test_dynproc.TestDPM.testAcceptConnect",
    "test_dynproc.TestDPM.testConnectAccept",
    "test_dynproc.TestDPM.testJoin",
)
# Open MPI needs its launcher to make a communicator from groups. These run with all others.
NOT_SERVED_FOR_OPEN_MPI = r"test_comm.*CreateFromGroup"


def run_as_rank(folder, runner, *arguments):
    """Run mpi4py's test runner, and write down each result as soon as it is known."""

    def recording(method, outcome):
        def record(self, test, *details):
            with open(f"{folder}/{os.getpid()}.jsonl", "a") as file:
                print(json.dumps([test.id(), outcome]), file=file)
            method(self, test, *details)

        return record

    outcomes = {"Success": "passed", "Skip": "skipped", "Failure": "failed", "Error": "failed"}
    for name, outcome in outcomes.items():
        method = getattr(unittest.TextTestResult, f"add{name}")
        setattr(unittest.TextTestResult, f"add{name}", recording(method, outcome))
    sys.argv[:] = runner, "--no-builddir", *arguments
    sys.path[0] = os.path.dirname(runner)
    runpy.run_path(runner, run_name="__main__")


def fetch_tests(python):
    """Return test/main.py from the source distribution of the mpi4py that is installed."""
    ask = [python, "-c", "import mpi4py; print(mpi4py.__version__)"]
    version = subprocess.check_output(ask, text=True).strip()
    main = BUILD / f"mpi4py-{version}/test/main.py"
    if not main.exists():
        flags = "--quiet", "--no-deps", "--no-binary=mpi4py", f"--dest={BUILD}"
        subprocess.run([python, "-m", "pip", "download", *flags, f"mpi4py=={version}"], check=True)
        with tarfile.open(BUILD / f"mpi4py-{version}.tar.gz") as archive:
            archive.extractall(BUILD, filter="data")
    return main


def run_job(command, environ, arguments, log, seconds):
    """Return each test's worst outcome on any rank, and whether the job has ended by itself."""
    with tempfile.TemporaryDirectory() as folder, open(log, "a") as output:
        words = [*command, __file__, "--as-rank", folder, *map(str, arguments)]
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        with subprocess.Popen(words, env=environ, cwd=BUILD, **streams) as job:
            try:
                job.wait(seconds)
            except subprocess.TimeoutExpired:
                job.terminate()
            has_ended = job.returncode is not None
        lines = [line for path in Path(folder).iterdir() for line in path.read_text().splitlines()]
    order = "skipped", "passed", "failed"
    return dict(sorted(map(json.loads, lines), key=lambda row: order.index(row[1]))), has_ended


def compare(mpi, ranks, arguments):
    """Print how one MPI fares under both launchers. Return the number of surprises."""
    from benchmarks.launchers import ENVIRON

    theirs = mpi.command(ranks, "")[:-1]
    python = theirs[-1]
    ours = [sys.executable, "-m", "oarlock", "launch", "--device=cpu", f"-n{ranks}", python]
    environ = ENVIRON | YIELDING | {"PATH": f"{Path(python).parent}:{ENVIRON['PATH']}"}
    main = fetch_tests(python)
    everything = [main, "-e", "test_spawn", "-e", "test_dynproc", *arguments]
    results, surprises = {}, []
    for name, command in ("oarlock", ours), ("mpiexec", theirs):
        log = BUILD / f"{mpi.name} under {name}.log"
        log.unlink(missing_ok=True)
        without_spawn = environ | {"MPI4PY_TEST_SPAWN": "0"}
        results[name], has_ended = run_job(command, without_spawn, everything, log, SECONDS_PER_JOB)
        if not has_ended or not results[name]:
            surprises.append(f"the job under {name} did not finish; see {log}")
        for test in NOT_SERVED:
            outcomes, has_ended = run_job(
                command, environ, [main, "-f", test], log, SECONDS_TO_REFUSE
            )
            results[name][test] = outcomes.get(test, "failed")
            if name == "oarlock" and not has_ended:
                surprises.append(f"{test} hangs")
        counts = Counter(results[name].values())
        print(f"{mpi.name} under {name}, {ranks} ranks: {dict(sorted(counts.items()))}", flush=True)
    for test, outcome in results["mpiexec"].items():
        if outcome == "passed" and results["oarlock"].get(test) != "passed":
            needs_groups = mpi.name == "Open MPI" and re.match(NOT_SERVED_FOR_OPEN_MPI, test)
            if test in NOT_SERVED or needs_groups:
                print(f"  not served: {test}")
            else:
                surprises.append(f"{test}: {results['oarlock'].get(test, 'did not run')}")
    for surprise in surprises[:50]:
        print(f"  UNEXPECTED: {surprise}", flush=True)
    return len(surprises)


def main():
    from benchmarks.launchers import MPIS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", type=int, default=2)
    parser.add_argument("--mpi", choices=[mpi.name for mpi in MPIS])
    parser.add_argument("arguments", nargs="*")
    options = parser.parse_args()
    BUILD.mkdir(parents=True, exist_ok=True)
    chosen = [mpi for mpi in MPIS if options.mpi in (None, mpi.name)]
    surprises = sum(compare(mpi, options.n, options.arguments) for mpi in chosen)
    return surprises > 0


if __name__ == "__main__":
    if sys.argv[1:2] == ["--as-rank"]:
        run_as_rank(*sys.argv[2:])
    else:
        sys.exit(main())
