"""Draws docs/all-reduce.png. Run as a program, it reads the figures from stdin."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence


def label(size: int) -> str:
    power = (size.bit_length() - 1) // 10
    return f"{size >> 10 * power} {('B', 'KiB', 'MiB')[power]}"


def draw(sizes: Sequence[int], times: Mapping[str, list[float]]) -> None:
    from benchmarks.launchers import ROOT, install

    command = install(("matplotlib",)) / "python", __file__, ROOT / "docs" / "all-reduce.png"
    subprocess.run(command, input=json.dumps([sizes, times]), text=True, check=True)


def _main() -> None:
    from matplotlib.figure import Figure

    sizes, times = json.load(sys.stdin)
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    memory, tcp = figure.subplots(1, 2, sharey=True)
    for name, values in times.items():
        axes = tcp if name.endswith(("tcp", "Gloo")) else memory
        ours = name.startswith(("oarlock", "group"))
        axes.loglog(sizes, values, "o-" if ours else "--", label=name, markersize=4)
    for axes, title in (memory, "Shared memory"), (tcp, "TCP on loopback"):
        axes.set_title(title)
        axes.set_xticks(sizes[::2], map(label, sizes[::2]))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
    memory.set_ylabel("microseconds (lower is better)")
    figure.suptitle("float32 all-reduce on 2 ranks, called from Python")
    figure.savefig(sys.argv[1], dpi=90)


if __name__ == "__main__":
    _main()
