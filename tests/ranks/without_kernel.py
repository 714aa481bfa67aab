"""without_kernel.py RANKS PROGRAM ARGS: run a program as if some ranks had no C kernel."""

import os
import runpy
import sys

if os.environ["RANK"] in sys.argv[1].split(","):
    sys.modules["oarlock.kernels.backends._native"] = None
del sys.argv[:2]
runpy.run_path(sys.argv[0], run_name="__main__")
