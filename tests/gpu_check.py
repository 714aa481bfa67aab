"""Runs everything that needs a real GPU, and ends with a table. `make gpu-check` sets it up."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
RANKS = ROOT / "tests" / "ranks"
ENVIRON = os.environ | {"NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN")}

PROBE = """
from oarlock.kernels.backends.nccl import cuda
versions, cupy = cuda.versions(), cuda.load_cupy()
print(cuda.device_count(), cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), "|", versions)
"""
IMPORT_LIMIT = 600  # seconds, which only a driver that hangs should reach

# Each has a title, the arguments of gpu_faults.py, the error on rank 0, and the job's exit code.
FAULTS = [
    ("a killed rank", "killed", "PeerLost", 137),
    ("killed, while connecting", "killed connect", "PeerLost", 137),
    ("killed, at a branch", "killed branch", "PeerLost", 137),
    ("a rank that left", "gone", "PeerLost", 1),
    ("a late rank", "late", "CollectiveTimeout", 1),
    ("late, while connecting", "late connect", "CollectiveTimeout", 1),
    ("late, with a full queue", "late run_ahead", "CollectiveTimeout", 1),
    ("a stuck GPU, during a load", "stuck load_with_task", "CollectiveTimeout", 1),
    ("a mismatch", "shape", "CollectiveMismatch", 1),
]
# These are the scenarios of torch_watching.py, with what the job must print in each.
WATCHING = {
    "late": "for rank 1 in all_reduce(float32[4]) at torch_watching.py",
    "mismatch": "rank 1: all_reduce(int32[4]) at torch_watching.py",
    "straggler": "rank 1 was a straggler",
    "capture": "captured",
}
# Each has the argument of gpu_torch.py, the launcher's flags, the report's words and the exit code.
PYTORCH_JOBS = [
    ("nothing", "", "trained", 0),
    ("die", "--preload=torch --max-restarts=1", "trained", 0),
    ("raise_error", "", "rank 1 raised KeyError", 1),
    ("die", "", "rank 1 was killed", 137),
    ("leave", "", "rank 1 exited", 1),
    ("fill_memory", "", "rank 1 raised torch.OutOfMemoryError", 1),
    ("use_bad_label", "", "rank 1 ", 1),
    ("hang", "--collective-timeout=8", "for rank 1 in all_reduce", 124),
    ("outwait_nccl", "", "rank 1 ", 134),
    ("make_other_call", "--collective-timeout=8", "made a different collective call", 124),
]


def python(*words, **options):
    command = [sys.executable, *map(str, words)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, env=ENVIRON, text=True, errors="replace", **streams | options)


def probe(source):
    """Run a line of Python, and return whether it worked and the last line that it printed."""
    try:
        done = python("-c", source, timeout=IMPORT_LIMIT)
    except subprocess.TimeoutExpired:
        return False, f"an import has not finished in {IMPORT_LIMIT} s"
    return done.returncode == 0, done.stdout.strip().rpartition("\n")[2]


def launch(ranks, seconds, *words, **options):
    flags = "-n", ranks, "--device", "gpu", "--share-devices", "--grace", 3, "--timeout", seconds
    return python("-m", "oarlock", "launch", *flags, *words, **options)


class Check(NamedTuple):
    title: str
    ranks: int  # With 0, the program starts its own.
    seconds: int  # Imports aside, these limits add up to about ten minutes.
    program: list
    proof: str  # what it must print
    code: int = 0


def checks(gpus, has_torch):
    suite, correct = RANKS / "collectives.py", "all correct on nccl"
    yield Check("the backend suite on 2 ranks", 2, 90, [suite, "nccl", 300], correct)
    yield Check("the backend suite on 3 ranks", 3, 60, [suite, "nccl", 100, 1], correct)
    yield Check("streams", 2, 40, [RANKS / "gpu_streams.py"], "all in order")
    if has_torch:
        yield Check("PyTorch's streams", 2, 40, [RANKS / "gpu_streams.py", "torch"], "all in order")
        yield Check("oarlock beside NCCL", 2, 40, [RANKS / "torch_with_nccl.py"], "both work")
        for scenario, proof in WATCHING.items():
            program = ["--warn-after=3", RANKS / "torch_watching.py", "nccl", scenario]
            yield Check(f"watching PyTorch: {scenario}", 2, 30, program, proof)
        for fault, flags, proof, code in PYTORCH_JOBS:
            program = [*flags.split(), RANKS / "gpu_torch.py", fault]
            yield Check(f"PyTorch: {fault} {flags}".strip(), 2, 45, program, proof, code)
        pool = [RANKS / "gpu_pool.py", "torch"]
        yield Check("a pool with PyTorch", 0, 90, pool, "the pool went on")
    yield Check("a pool with CuPy", 0, 90, [RANKS / "gpu_pool.py", "cupy"], "the pool went on")
    matched = "all matched on nccl"
    yield Check("tags, probes and objects", 3, 40, [RANKS / "messages.py", "nccl"], matched)
    yield Check("uneven collectives", 3, 40, [RANKS / "uneven.py", "nccl", 32], matched)
    yield Check("messages and kernel loads", 2, 40, [RANKS / "gpu_messages.py"], "no deadlock")
    yield Check("groups formed anew", 2, 60, [RANKS / "regroup.py", "nccl"], "regrouped")
    arrays = ["--max-restarts=3", RANKS / "recovering_arrays.py", "cupy"]
    yield Check("recovery", 2, 60, arrays, "recovered with the right values")
    if has_torch:
        faults = "--fault=0:3:backward", "--fault=1:9:update"
        ddp = ["--max-restarts=2", RANKS / "recovering_torch.py", "nccl", *faults]
        yield Check("recovery of PyTorch's DDP", 2, 90, ddp, "of rank 1 alone; recovered")
    yield Check("ops and steps", 1, 240, [RANKS / "gpu_training.py"], "the same as on the CPU")
    if gpus > 1:
        yield Check("tensors on two GPUs", 1, 40, [RANKS / "gpu_places.py"], "in their places")
    yield Check("data-parallel training", 2, 40, [RANKS / "data_parallel.py"], "process, on gpu")
    digits = [ROOT / "examples/digits_layers.py", "--epochs=15"]
    yield Check("the digits example", 2, 30, digits, "accuracy: 9")
    for title, words, error, code in FAULTS:
        program = [RANKS / "gpu_faults.py", *words.split()]
        yield Check(title, 2, 15, program, f"caught {error}", code)


def run_check(check, patience, for_imports):
    """Return whether the check has passed, its line of the table, and its output."""
    began = time.monotonic()
    limit = check.seconds * patience + for_imports
    # Some programs leave files behind, by which they tell a restart from the first start.
    with tempfile.TemporaryDirectory() as folder:
        if check.ranks:
            done = launch(check.ranks, limit, *check.program, cwd=folder)
            code, output = done.returncode, done.stdout
        else:
            try:
                done = python(*check.program, cwd=folder, timeout=limit)
                code, output = done.returncode, done.stdout
            except subprocess.TimeoutExpired as expired:
                code, output = None, (expired.stdout or b"").decode(errors="replace")
    acted = re.search(r"\] acted on it$", output, re.MULTILINE)
    passed = code == check.code and check.proof in output and not acted
    verdict = "ok"
    if not passed:
        verdict = f"FAILED, with exit code {code}"
    return passed, f"{check.title:<50} {time.monotonic() - began:4.0f} s  {verdict}", output


def measure(ranks, seconds, name, *arguments):
    """Run one of the benchmarks' programs, and return its result."""
    with tempfile.TemporaryDirectory() as folder:
        program = ROOT / "benchmarks" / "programs" / name
        done = launch(ranks, seconds, program, *arguments, cwd=folder)
        if done.returncode:
            sys.exit(f"{done.stdout[-4000:]}\ngpu-check: {name} has FAILED")
        return json.loads(Path(folder, "result").read_text())


def print_timings(ranks, seconds, largest, has_torch):
    peers = []
    if has_torch:
        peers.append("torch")
    else:
        print("\nPyTorch is missing or has no CUDA, so it is left out.")

    print(f"\nall_reduce on {ranks} ranks, in us a call")
    for size, times in measure(ranks, seconds, "nccl.py", largest, *peers).items():
        ours = times.pop("oarlock")
        others = (f"{name} {t:10,.1f} ({ours / t:.2f}x)" for name, t in times.items())
        print(f"{size:>10}  oarlock {ours:10,.1f}", *others, sep="  ")

    print("\nCPU time of a call on 8 bytes, in us")
    for call, times in measure(2, seconds, "nccl_overhead.py", 50, 9, *peers).items():
        print(
            f"  {call:<26} caller {times['caller']:6.1f}  all threads {times['all_threads']:6.0f}"
        )

    if has_torch:
        print("\nA training step on one rank, in us")
        for model, times in measure(1, seconds, "gpu_training.py").items():
            ours, theirs = times["oarlock"], times["PyTorch"]
            print(
                f"  {model:<26} oarlock {ours:6,.0f}  PyTorch {theirs:6,.0f} ({ours / theirs:.2f}x)"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--largest", default="256M", help="the last size to time")
    parser.add_argument("--patience", type=int, default=1, help="a factor for the time limits")
    parser.add_argument("--only", default="", help="a pattern for the titles of the checks to run")
    parser.add_argument("--jobs", type=int, default=1, help="how many checks run at once")
    parser.add_argument("--log", default=os.devnull, help="a file for the output of all checks")
    options = parser.parse_args()
    began = time.monotonic()
    works, output = probe(PROBE)
    if not works:
        sys.exit(f"gpu-check: there is no GPU to check: {output}")
    count, _, machine = output.partition(" ")
    has_torch, _ = probe("import torch; assert torch.cuda.is_available()")
    # Every rank makes such imports again, so a slow disk gets more time for each check.
    for_imports = round(2 * (time.monotonic() - began))

    print(machine, flush=True)
    chosen = [each for each in checks(int(count), has_torch) if re.search(options.only, each.title)]
    all_passed = True
    with ThreadPoolExecutor(options.jobs) as threads, open(options.log, "w") as log:
        runs = [threads.submit(run_check, each, options.patience, for_imports) for each in chosen]
        for run in as_completed(runs):
            passed, line, output = run.result()
            all_passed &= passed
            if not passed:
                print(output[-4000:])
            print(line, flush=True)
            print("=====", line, f"\n{output}", file=log, flush=True)
    print("", machine, *(run.result()[1] for run in runs), sep="\n")
    if re.search(options.only, "timings"):
        seconds = 90 * options.patience + for_imports
        print_timings(max(2, int(count)), seconds, options.largest, has_torch)
    if count == "1":
        print(
            "\nThe ranks took turns on one GPU and spoke over sockets, which slows each collective."
        )
        print("Placing tensors on a second GPU was not checked.")
    if not all_passed:
        sys.exit(1)


if __name__ == "__main__":
    main()
