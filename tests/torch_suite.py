"""Run the distributed tests in PyTorch's wheel on Gloo and on oarlock's backend, and compare.

Usage: torch_suite.py [--failed] [PATTERN...]

Each test runs on Gloo first. If it passes there, it must also pass on the backend "oarlock", and
with Gloo "replaced" as by `--replace-gloo`, unless EXCEPTIONS has it. A skip is no pass.
`--failed` runs again only what has not run yet, has failed on Gloo, or was unexpected.
"""

import argparse
import concurrent.futures
import faulthandler
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
import unittest
from collections import Counter
from pathlib import Path

RANKS = 4
MOST_RANKS = 8  # for a test that skips itself on fewer
SECONDS_PER_TEST = 120
RESULTS = Path(__file__).parent.parent / "build/torch-suite.json"

# The tests decide on import whether to skip themselves, by this name. So all get Gloo's name then.
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), INIT_METHOD="file://")
os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import torch._dynamo  # noqa: E402  Otherwise each rank would import it for itself.
from torch.testing._internal import common_distributed, common_utils  # noqa: E402
from torch.testing._internal.distributed import ddp_under_dist_autograd_test as rpc  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402
from torch.testing._internal.distributed.rpc.tensorpipe_rpc_agent_test_fixture import (  # noqa: E402
    TensorPipeRpcAgentTestFixture,
)

from oarlock.compat import torch_entry, torch_gloo, torch_group  # noqa: E402

BLAMES_RANK_0 = (
    ("oarlock", "replaced"),
    "it expects the ranks other than 0 to blame rank 0, where oarlock names the absent rank on all",
)
# Each of these tests has the backends on which it cannot apply, and the reason.
EXCEPTIONS = {
    "test_monitored_barrier_gloo": BLAMES_RANK_0,
    "test_monitored_barrier_failure_order": BLAMES_RANK_0,
    "test_ddp_logging_data_cpu": (
        ("replaced",),
        "it expects Gloo's name and threads in DDP's log, whose C++ reads them from Gloo's object",
    ),
}

GROUP_TYPES = {
    "gloo": torch.distributed.ProcessGroup,
    "oarlock": torch_group.ProcessGroup,
    "replaced": torch_gloo.GlooReplacement,
}
FORK = multiprocessing.get_context("fork")
SKIPS = common_distributed.TEST_SKIPS


class Backends(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    ours = "oarlock", "replaced"


class WithRpc(TensorPipeRpcAgentTestFixture, common_distributed.MultiProcessTestCase):
    ours = ("replaced",)  # These tests spell out "gloo".


class UnderAutograd(rpc.DdpUnderDistAutogradTest, WithRpc):
    pass


class Comparison(rpc.DdpComparisonTest, WithRpc):
    pass


SUITES = {
    name: suite
    for suite in (Backends, UnderAutograd, Comparison)
    for name in unittest.TestLoader().getTestCaseNames(suite)
}


class LikeGloo(str):
    """A backend's name that takes the branch for Gloo in a test's `if BACKEND == "gloo"`."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (str(self), "gloo")


def run_rank(backend, name, rank, folder):
    log = os.open(f"{folder}/{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.dump_traceback_later(SECONDS_PER_TEST - 5)  # This shows where a rank hangs.
    if backend == "replaced":
        os.environ["OARLOCK_REPLACE_GLOO"] = "1"
        torch_entry.register()
    if backend == "oarlock":
        os.environ["BACKEND"] = distributed_test.BACKEND = LikeGloo("oarlock")
        # Without this, the tests would pass without looking at the profiler's events.
        distributed_test.PROFILING_SUPPORTED_BACKENDS.append("oarlock")
        distributed_test.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append("oarlock")
    init = torch.distributed.init_process_group

    def init_and_check(*arguments, **named):
        init(*arguments, **named)
        assert type(torch.distributed.group.WORLD) is GROUP_TYPES[backend]

    torch.distributed.init_process_group = init_and_check
    common_utils.SEED = 1234
    pipe, _other_end = FORK.Pipe()
    SUITES[name]._run(rank, name, f"{folder}/store", pipe)


def run_test(backend, name, size=RANKS):
    """Return "passed", "skipped" or "failed", and what the ranks have printed."""
    with tempfile.TemporaryDirectory() as folder:
        distributed_test.INIT_METHOD = f"file://{folder}/second-store"
        os.environ.update(INIT_METHOD=distributed_test.INIT_METHOD)
        os.environ.update(TEMP_DIR=folder, WORLD_SIZE=str(size))
        os.mkdir(f"{folder}/barrier")
        os.mkdir(f"{folder}/test_dir")
        ranks = [
            FORK.Process(target=run_rank, args=(backend, name, rank, folder))
            for rank in range(int(SUITES[name](name).world_size))
        ]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + SECONDS_PER_TEST
        for rank in ranks:
            rank.join(max(0, deadline - time.monotonic()))
            rank.kill()
            rank.join()
        output = "".join(path.read_text() for path in sorted(Path(folder).glob("*.log")))
    output = re.sub(r"(?m)^(\[rank\d\]):E.*?\]", r"\1", output)  # the prefixes of PyTorch's log
    codes = {rank.exitcode for rank in ranks}
    if codes == {0}:
        return "passed", output
    if codes == {SKIPS["small_worldsize"].exit_code} and size < MOST_RANKS:
        return run_test(backend, name, MOST_RANKS)
    if codes <= {skip.exit_code for skip in SKIPS.values()}:
        return "skipped", output
    return "failed", f"{output}\nThe ranks exited with {codes}."


def compare(name, known):
    """Return the test's result on each backend. Those that are `known` to pass are not run."""
    if getattr(getattr(SUITES[name], name), "__unittest_skip__", False):
        return {"gloo": "skipped"}
    results = {}
    for backend in "gloo", *SUITES[name].ours:
        if known.get(backend) == "passed":
            results[backend] = "passed"
            continue
        results[backend], output = run_test(backend, name)
        if results["gloo"] == "failed" or backend in surprises(name, results):
            print(f"\n{name} {results[backend]} on {backend}:\n{output[-2000:]}", flush=True)
        if results["gloo"] != "passed":
            break
    return results


def surprises(name, results):
    """Return those of oarlock's backends on which a test does not do what EXCEPTIONS says."""
    excepted, _ = EXCEPTIONS.get(name, ((), ""))
    ours = [backend for backend in results if backend != "gloo"]
    return [backend for backend in ours if (results[backend] == "passed") == (backend in excepted)]


def is_settled(name, results):
    """A test can fail on Gloo only because the machine is busy, which would leave it uncompared."""
    return results.get("gloo") in ("passed", "skipped") and not surprises(name, results)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--failed", action="store_true")
    parser.add_argument("patterns", nargs="*", default=[""])
    options = parser.parse_args()
    names = [name for name in SUITES if any(pattern in name for pattern in options.patterns)]
    results = {}
    if options.failed:
        results = json.loads(RESULTS.read_text())
        names = [name for name in names if not is_settled(name, results.get(name, {}))]

    RESULTS.parent.mkdir(exist_ok=True)
    # The tests spend most of their time asleep in their own barriers.
    with concurrent.futures.ProcessPoolExecutor(2 * len(os.sched_getaffinity(0)), FORK) as pool:
        known = [results.get(name, {}) for name in names]
        for name, result in zip(names, pool.map(compare, names, known), strict=True):
            results[name] = result
            RESULTS.write_text(json.dumps(results, indent=1))  # An interrupted run can be resumed.

    for backend in GROUP_TYPES:
        counts = Counter(each[backend] for each in results.values() if backend in each)
        print(f"{backend}: {', '.join(f'{count} {word}' for word, count in counts.most_common())}")
    for name, (backends, reason) in EXCEPTIONS.items():
        print(f"{name} cannot apply to {' or '.join(backends)}: {reason}")
    wrong = [(name, backend) for name in results for backend in surprises(name, results[name])]
    for name, backend in wrong:
        print(f"UNEXPECTED: {name} {results[name][backend]} on {backend}")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
