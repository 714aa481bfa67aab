"""Runs all that needs a real GPU, and ends with a table. `make gpu-check` sets it up."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
RANKS = ROOT / "tests" / "ranks"
ENVIRON = os.environ | {"NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN")}

PROBE = """
from oarlock.kernels.nccl import cuda
versions, cupy = cuda.versions(), cuda.load_cupy()
print(cuda.device_count(), cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), "|", versions)
"""


def python(*words, **options):
    command = [sys.executable, *map(str, words)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, env=ENVIRON, text=True, errors="replace", **streams | options)


def launch(ranks, seconds, *words, **options):
    """The limits add up to under ten minutes."""
    flags = "-n", ranks, "--device", "gpu", "--share-devices", "--grace", 3, "--timeout", seconds
    return python("-m", "oarlock", "launch", *flags, *words, **options)


def checks(has_torch):
    """A title, the ranks, a time limit, the program, its exit code, and what it must print."""
    suite, faults = RANKS / "collectives.py", RANKS / "gpu_faults.py"
    yield "the backend suite", 2, 90, [suite, "nccl", 300], 0, "all correct on nccl"
    yield "the backend suite", 3, 60, [suite, "nccl", 100, 1], 0, "all correct on nccl"
    streams = [RANKS / "gpu_streams.py", *["torch"] * has_torch]
    yield "streams" + ", PyTorch's too" * has_torch, 2, 40, streams, 0, "all in order"
    yield "ops and steps", 1, 70, [RANKS / "gpu_training.py"], 0, "the same as on the CPU"
    yield "data-parallel training", 2, 40, [RANKS / "data_parallel.py"], 0, "process, on gpu"
    yield (
        "the digits example",
        2,
        30,
        [ROOT / "examples/digits_layers.py", "--epochs=15"],
        0,
        "accuracy: 9",
    )
    yield "a killed rank", 2, 20, [faults, "killed"], 137, "caught PeerLost"
    yield "a rank that left", 2, 20, [faults, "gone"], 1, "caught PeerLost"
    yield "a late rank", 2, 20, [faults, "late"], 1, "caught CollectiveTimeout"
    yield "a mismatch", 2, 20, [faults, "shape"], 1, "caught CollectiveMismatch"


def timings(ranks, largest, has_torch):
    """Lines of the table, and whether the program ran."""
    with tempfile.TemporaryDirectory() as folder:
        program = ROOT / "benchmarks" / "programs" / "nccl.py"
        done = launch(ranks, 90, program, largest, *["torch"] * has_torch, cwd=folder)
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
        lines.append(f"{size:>10}  oarlock {ours:10,.1f}  {'  '.join(peers)}{'  missed' * missed}")
    if not has_torch:
        lines.append("PyTorch is missing or has no CUDA, so it was left out.")
    return lines, True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--largest", default="256M", help="the last size to time")
    parser.add_argument("--patience", type=int, default=1, help="a factor for the time limits")
    options = parser.parse_args()
    probe = python("-c", PROBE, timeout=30)
    last = probe.stdout.strip().rpartition("\n")[2]
    if probe.returncode:
        sys.exit(f"gpu-check: there is no GPU to check: {last}")
    count, _, machine = last.partition(" ")
    has_torch = not python(
        "-c", "import torch; assert torch.cuda.is_available()", timeout=30
    ).returncode

    table, passed = [machine], True
    for title, ranks, seconds, program, code, proof in checks(has_torch):
        began = time.monotonic()
        done = launch(ranks, seconds * options.patience, *program)
        fine = (
            done.returncode == code and proof in done.stdout and "] the result" not in done.stdout
        )
        passed &= fine
        table.append(
            f"{title:<26} {ranks} ranks  {'ok' if fine else 'FAILED':<6} "
            f"{time.monotonic() - began:4.0f} s"
        )
        print(table[-1] if fine else f"{done.stdout[-4000:]}\n{table[-1]}", flush=True)
    lines, ran = timings(max(2, int(count)), options.largest, has_torch)
    if count == "1":
        lines.append("The ranks shared one GPU and spoke over sockets, so these times show little.")
    print("", *table, *lines, sep="\n")
    sys.exit(0 if passed and ran else 1)


main()
