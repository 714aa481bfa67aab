"""Run a small NumPy function on two ranks with `spawn`.

Usage: spawn_numpy.py oarlock|torch

The two stamp files record when the call of `spawn` began and ended.
"""

import sys
import time
from pathlib import Path

import numpy as np


def work(*_: object) -> float:
    """Do a trivial computation. PyTorch passes the rank as an argument, and oarlock does not."""
    return float(np.ones(1000).sum())


if __name__ == "__main__":
    # Importing either library in the caller is not timed.
    if sys.argv[1] == "oarlock":
        from oarlock import spawn
    else:
        from torch.multiprocessing import spawn
    Path("stamp-start").write_text(str(time.monotonic()))
    spawn(work, nprocs=2)
    Path("stamp-end").write_text(str(time.monotonic()))
