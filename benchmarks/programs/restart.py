"""Fail once, so that the launcher restarts the two ranks.

Usage: restart.py raises|"is killed"

The earliest stamp file records the failure of rank 1. The other two record when the restarted ranks
had imported torch.
"""

import os
import sys
import time

import torch  # noqa: F401


def write_stamp() -> None:
    with open(f"stamp-{os.getpid()}", "w") as file:
        file.write(str(time.monotonic()))


if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
    write_stamp()
elif os.environ["RANK"] == "0":
    time.sleep(60)
else:
    # The delay varies between runs, so that the failure is not in step with a launcher that polls.
    time.sleep(0.5 + os.getpid() % 100 / 1000)
    write_stamp()
    if sys.argv[1] != "raises":
        os.kill(os.getpid(), 9)
    raise RuntimeError("crash")
