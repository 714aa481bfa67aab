"""Write many lines of 100 bytes to stdout, as fast as possible.

Usage: chatter.py MEGABYTES

The stamp file records when the writing began.
"""

import os
import sys
import time

line = b"x" * 99 + b"\n"
block = line * 500
total_bytes = int(sys.argv[1]) * 10**6
with open(f"stamp-{os.getpid()}", "w") as stamp:
    stamp.write(str(time.monotonic()))
with open(1, "wb", closefd=False) as stdout:
    for _ in range(total_bytes // len(block)):
        stdout.write(block)
