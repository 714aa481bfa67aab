"""Draw docs/all-reduce.png.

Matplotlib is in a virtual environment of its own. So `draw` runs this file as a script on that
environment's Python, and sends it the figures on stdin.
"""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence


def size_label(size: int) -> str:
    """Return a number of bytes as text, such as "4 KiB" for 4096."""
    if size >= 1 << 20:
        return f"{size >> 20} MiB"
    if size >= 1 << 10:
        return f"{size >> 10} KiB"
    return f"{size} B"


def draw(sizes: Sequence[int], times: Mapping[str, list[float]]) -> None:
    """Plot each launcher's times against the sizes."""
    # This import is here because the package is not on the path when this file runs as a script.
    from benchmarks.launchers import ROOT, install

    command = install(("matplotlib",)) / "python", __file__, ROOT / "docs" / "all-reduce.png"
    subprocess.run(command, input=json.dumps([sizes, times]), text=True, check=True)


def _main() -> None:
    from matplotlib.figure import Figure

    sizes, times = json.load(sys.stdin)
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    memory_axes, tcp_axes = figure.subplots(1, 2, sharey=True)
    for name, values in times.items():
        axes = memory_axes
        if name.endswith(("tcp", "Gloo")):
            axes = tcp_axes
        style = "--"
        if name.startswith(("oarlock", "group")):
            style = "o-"
        axes.loglog(sizes, values, style, label=name, markersize=4)

    memory_axes.set_title("Shared memory")
    tcp_axes.set_title("TCP on loopback")
    for axes in memory_axes, tcp_axes:
        axes.set_xticks(sizes[::2], map(size_label, sizes[::2]))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
    memory_axes.set_ylabel("microseconds (lower is better)")
    figure.suptitle("float32 all-reduce on 2 ranks, called from Python")
    figure.savefig(sys.argv[1], dpi=90)


if __name__ == "__main__":
    _main()
