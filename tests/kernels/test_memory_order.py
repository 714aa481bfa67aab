"""The code for shared memory must not rely on x86, which orders more accesses than Arm."""

import os
import subprocess
from pathlib import Path

import pytest
from harness import ROOT

NATIVE = ROOT / "oarlock/kernels/backends/native"
SOURCES = {  # by the program that drives them
    "channel_threads": ["channel", "collectives", "copy"],
    "arena_threads": ["arena", "arena_receive", "arena_send", "single_copy", "copy"],
}


@pytest.mark.heavy
@pytest.mark.parametrize("name", SOURCES)
def test_thread_sanitizer_finds_no_race(sandbox, name):
    program = sandbox.folder / name
    sources = [NATIVE / f"{source}.c" for source in SOURCES[name]]
    sources.append(Path(__file__).with_name(f"{name}.c"))
    flags = "-O1", "-g", "-fsanitize=thread", f"-I{NATIVE}"
    subprocess.run(["gcc", *flags, *sources, "-o", program], check=True)
    # The sanitizer cannot start if the system places mappings too randomly.
    fixed_addresses = "setarch", os.uname().machine, "--addr-no-randomize"
    for ranks in 2, 3:
        job = sandbox.popen([*fixed_addresses, program, ranks]).finish(0)
        assert (job.out, job.err) == ("done\n", "")
