"""Run the distributed tests in PyTorch's wheel on Gloo and on oarlock's backend, and compare.

Usage: torch_suite.py [--failed] [PATTERN...]

Each test runs on Gloo first. If it passes there, it runs on the backend "oarlock", and as with
`--replace-gloo`. It must then pass on both, unless EXCEPTIONS has it. A skip is no pass.
`--failed` runs only what did not pass the last time.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import os
import sys
import tempfile
import time
import unittest
from collections import Counter
from pathlib import Path

RANKS = 3
SECONDS_PER_TEST = 120
RESULTS = Path(__file__).parent.parent / "build/torch-suite.json"
OURS = "oarlock", "replaced"

# The tests decide on import whether to skip themselves, by this name. So all get Gloo's name then.
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), INIT_METHOD="file://")
os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import torch._dynamo  # noqa: E402, F401  Otherwise each rank would import it for itself.
from torch.testing._internal import common_distributed, common_utils  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402

from oarlock.compat import torch_entry, torch_gloo  # noqa: E402, F401

# Each of these has the backends on which it cannot apply, and the reason.
EXCEPTIONS = {}

FORK = multiprocessing.get_context("fork")
SKIP_CODES = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    pass


def run_rank(backend, name, rank, folder):
    log = os.open(f"{folder}/{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    if backend == "replaced":
        os.environ["OARLOCK_REPLACE_GLOO"] = "1"
        torch_entry.register()
    if backend == "oarlock":
        os.environ["BACKEND"] = distributed_test.BACKEND = "oarlock"
        # Without this, the tests would pass without looking at the profiler's events.
        distributed_test.PROFILING_SUPPORTED_BACKENDS.append("oarlock")
        distributed_test.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append("oarlock")
    common_utils.SEED = 1234
    pipe, _other_end = FORK.Pipe()
    Suite._run(rank, name, f"{folder}/store", pipe)


def run_test(backend, name):
    """Return "passed", "skipped" or "failed", and what the ranks have printed."""
    with tempfile.TemporaryDirectory() as folder:
        distributed_test.INIT_METHOD = f"file://{folder}/second-store"
        os.environ.update(TEMP_DIR=folder, INIT_METHOD=distributed_test.INIT_METHOD)
        os.mkdir(f"{folder}/barrier")
        os.mkdir(f"{folder}/test_dir")
        ranks = [
            FORK.Process(target=run_rank, args=(backend, name, rank, folder))
            for rank in range(RANKS)
        ]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + SECONDS_PER_TEST
        for rank in ranks:
            rank.join(max(0, deadline - time.monotonic()))
            rank.kill()
            rank.join()
        output = "".join(path.read_text() for path in sorted(Path(folder).glob("*.log")))
    codes = {rank.exitcode for rank in ranks}
    if codes == {0}:
        return "passed", output
    if codes <= SKIP_CODES:
        return "skipped", output
    return "failed", f"{output}\nThe ranks exited with {codes}."


def compare(name, known):
    """Return the test's result on each backend. Those that are `known` to pass are not run."""
    if getattr(getattr(Suite, name), "__unittest_skip__", False):
        return {"gloo": "skipped"}
    results = {}
    for backend in "gloo", *OURS:
        if known.get(backend) == "passed":
            results[backend] = "passed"
            continue
        results[backend], output = run_test(backend, name)
        if results["gloo"] != "passed":
            break
        if results[backend] != "passed" and not is_excepted(name, backend):
            print(f"\n{name} {results[backend]} on {backend}:\n{output[-3000:]}", flush=True)
    return results


def is_excepted(name, backend):
    return name in EXCEPTIONS and backend in EXCEPTIONS[name][0]


def surprises(name, results):
    """Return the backends on which a test does not do what Gloo and EXCEPTIONS say it should."""
    if results["gloo"] != "passed":
        return []
    return [each for each in OURS if (results[each] == "passed") == is_excepted(name, each)]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--failed", action="store_true")
    parser.add_argument("patterns", nargs="*", default=[""])
    options = parser.parse_args()
    names = unittest.TestLoader().getTestCaseNames(Suite)
    names = [name for name in names if any(pattern in name for pattern in options.patterns)]
    results = {}
    if options.failed:
        results = json.loads(RESULTS.read_text())
        names = [name for name in names if name in results and surprises(name, results[name])]

    # The tests spend most of their time asleep in their own barriers.
    with concurrent.futures.ProcessPoolExecutor(2 * len(os.sched_getaffinity(0)), FORK) as pool:
        known = [results.get(name, {}) for name in names]
        results.update(zip(names, pool.map(compare, names, known), strict=True))
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(results, indent=1))

    for backend in "gloo", *OURS:
        counts = Counter(each[backend] for each in results.values() if backend in each)
        print(f"{backend}: {', '.join(f'{count} {word}' for word, count in counts.most_common())}")
    for name, (backends, reason) in EXCEPTIONS.items():
        print(f"{name} cannot apply to {' or '.join(backends)}: {reason}")
    wrong = [(name, each) for name in results for each in surprises(name, results[name])]
    for name, backend in wrong:
        print(f"UNEXPECTED: {name} {results[name][backend]} on {backend}")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
