"""python -m oarlock.compat SCRIPT [ARGS]: run it with `import paddle` resolving to oarlock."""

import os
import runpy
import sys


def main() -> None:
    words = sys.argv[1:]
    module = words[:1] == ["-m"]
    if len(words) <= module or words[module].startswith("-"):
        sys.exit("usage: python -m oarlock.compat [-m] SCRIPT [ARGS]")
    if not module and not os.path.exists(words[0]):
        sys.exit(f"oarlock: there is no script {words[0]!r}")
    sys.argv[:] = words[module:]
    if not module:
        sys.path[0] = os.path.dirname(os.path.realpath(words[0]))
    # On the path, and not in sys.modules, because that is what spawned ranks inherit.
    sys.path.insert(1, os.path.join(os.path.dirname(__file__), "shadow"))
    if module:
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    main()
