"""Runs a command on the simulated GPUs: python tests/simulated_gpu COMMAND..."""

import os
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)

import simulated_gpu  # noqa: E402

if len(sys.argv) < 2:
    sys.exit(__doc__)
if not simulated_gpu.IS_SUPPORTED:
    sys.exit("the simulated GPUs need an x86-64 processor")
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | simulated_gpu.environment())
