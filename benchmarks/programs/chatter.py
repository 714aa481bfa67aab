import os
import sys
import time

block = (b"x" * 99 + b"\n") * 500
with open(f"stamp-{os.getpid()}", "w") as stamp:
    stamp.write(str(time.monotonic()))
with open(1, "wb", closefd=False) as out:
    for _ in range(int(sys.argv[1]) * 10**6 // len(block)):
        out.write(block)
