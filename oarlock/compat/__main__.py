"""`python -m oarlock.compat` runs a script in which `import paddle` gives oarlock's adapter.

Like Python itself, it takes either `SCRIPT [ARGS]` or `-m MODULE [ARGS]`.
"""

import os
import runpy
import sys

from oarlock.compat import SHADOW_FOLDER


def main() -> None:
    words = sys.argv[1:]
    is_module = words[:1] == ["-m"]
    if is_module:
        words = words[1:]
    if not words or words[0].startswith("-"):
        sys.exit("usage: python -m oarlock.compat [-m] SCRIPT [ARGS]")
    target = words[0]
    if not is_module and not os.path.exists(target):
        sys.exit(f"oarlock: there is no script {target!r}")

    sys.argv[:] = words
    # The adapter goes on `sys.path`, and not into `sys.modules`, because the ranks that `spawn`
    # starts inherit only the path.
    sys.path.insert(1, SHADOW_FOLDER)
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        # Python puts a script's own folder first on the path.
        sys.path[0] = os.path.dirname(os.path.realpath(target))
        runpy.run_path(target, run_name="__main__")


if __name__ == "__main__":
    main()
