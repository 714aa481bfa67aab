"""Runs everything that needs a real GPU, and ends with a table. `make gpu-check` sets it up."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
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
    ranks: int
    seconds: int  # Imports aside, these limits add up to about ten minutes.
    program: list
    proof: str  # what it must print
    code: int = 0


def checks(gpus, has_torch):
    suite, correct = RANKS / "collectives.py", "all correct on nccl"
    yield Check("the backend suite", 2, 90, [suite, "nccl", 300], correct)
    yield Check("the backend suite", 3, 60, [suite, "nccl", 100, 1], correct)
    yield Check("streams", 2, 40, [RANKS / "gpu_streams.py"], "all in order")
    if has_torch:
        yield Check("PyTorch's streams", 2, 40, [RANKS / "gpu_streams.py", "torch"], "all in order")
        yield Check("oarlock beside NCCL", 2, 40, [RANKS / "torch_with_nccl.py"], "both work")
        for scenario, proof in WATCHING.items():
            program = ["--warn-after=3", RANKS / "torch_watching.py", "nccl", scenario]
            yield Check(f"watching PyTorch: {scenario}", 2, 30, program, proof)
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


def timings(ranks, seconds, largest, has_torch):
    """Return lines for the table, and whether the program that makes them ran."""
    with tempfile.TemporaryDirectory() as folder:
        program = ROOT / "benchmarks" / "programs" / "nccl.py"
        arguments = [largest]
        if has_torch:
            arguments.append("torch")
        done = launch(ranks, seconds, program, *arguments, cwd=folder)
        if done.returncode:
            print(done.stdout[-4000:])
            return ["timings: FAILED"], False
        rows = json.loads(Path(folder, "result").read_text())
    lines = [
        f"all_reduce on {ranks} ranks, in us a call "
        "(target: at most 1x PyTorch, and 1.05x bare NCCL from 16 MiB)"
    ]
    for size, times in rows.items():
        ours = times.pop("oarlock")
        peers = (f"{name} {t:10,.1f} ({ours / t:.2f}x)" for name, t in times.items())
        large = size in ("16 MiB", "256 MiB")
        missed = ours > times.get("PyTorch", ours) or (large and ours > 1.05 * times["bare"])
        line = f"{size:>10}  oarlock {ours:10,.1f}  {'  '.join(peers)}"
        if missed:
            line += "  missed"
        lines.append(line)
    if not has_torch:
        lines.append("PyTorch is missing or has no CUDA, so it was left out.")
    return lines, True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--largest", default="256M", help="the last size to time")
    parser.add_argument("--patience", type=int, default=1, help="a factor for the time limits")
    options = parser.parse_args()
    began = time.monotonic()
    works, output = probe(PROBE)
    if not works:
        sys.exit(f"gpu-check: there is no GPU to check: {output}")
    count, _, machine = output.partition(" ")
    has_torch, _ = probe("import torch; assert torch.cuda.is_available()")
    # Every rank makes such imports again, so a slow disk gets more time for each check.
    for_imports = round(2 * (time.monotonic() - began))

    table = [machine]
    passed = True
    for check in checks(int(count), has_torch):
        began = time.monotonic()
        done = launch(check.ranks, check.seconds * options.patience + for_imports, *check.program)
        acted = re.search(r"\] acted on it$", done.stdout, re.MULTILINE)
        fine = done.returncode == check.code and check.proof in done.stdout and not acted
        passed &= fine
        seconds = time.monotonic() - began
        verdict = "ok"
        if not fine:
            verdict = "FAILED"
            print(done.stdout[-4000:])
        table.append(f"{check.title:<26} {check.ranks} ranks  {verdict:<6} {seconds:4.0f} s")
        print(table[-1], flush=True)
    seconds = 90 * options.patience + for_imports
    lines, ran = timings(max(2, int(count)), seconds, options.largest, has_torch)
    if count == "1":
        lines.append("The ranks shared one GPU and spoke over sockets, so these times show little.")
        lines.append("Placing tensors on a second GPU was not checked.")
    print("", *table, *lines, sep="\n")
    if not (passed and ran):
        sys.exit(1)


if __name__ == "__main__":
    main()
