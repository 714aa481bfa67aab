"""Write files of the Criteo data set's shape, or with no arguments read one as a pipe command.

    click_data.py FOLDER FILES LINES raw|slots

A line has a label, 13 dense values and 26 ids. A raw line has each as `name:value`, and the other
kind is in the slot format already. A few ids are frequent and most are rare. The label depends on
the ids and on the dense values, so a model can learn it.
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

DENSE = 13
SPARSE = 26
IDS = 1_000_000
TEMPLATES = {
    "raw": "click:%d" + " dense:%.6g" * DENSE + "".join(f" {each}:%d" for each in range(SPARSE)),
    "slots": f"1 %d {DENSE}" + " %.6g" * DENSE + " 1 %d" * SPARSE,
}


def write(folder: Path, files: int, lines: int, template: str) -> None:
    import numpy as np

    random = np.random.default_rng(0)
    id_effects = random.normal(0, 0.35, IDS)
    dense_effects = random.normal(0, 1, DENSE)
    # As in Criteo's data, a column has from a few different ids to very many.
    sizes = np.geomspace(4, IDS, SPARSE)
    for number in range(files):
        ranks = (sizes ** random.random((lines, SPARSE))).astype(np.int64)
        ids = (ranks * 7919 + np.arange(SPARSE) * 38461) % IDS
        dense = random.random((lines, DENSE))
        logits = id_effects[ids].sum(1) + (dense - 0.5) @ dense_effects
        clicks = random.logistic(size=lines) < logits - logits.mean() - 1.5
        rows = np.column_stack([clicks, dense, ids]).tolist()
        (folder / f"part-{number}").write_text("".join(template % tuple(row) for row in rows))


def read() -> None:
    from paddle.distributed import fleet

    names = ["click", "dense", *map(str, range(SPARSE))]

    class Reader(fleet.MultiSlotDataGenerator):
        def generate_sample(self, line: str) -> Callable[[], Iterator[Any]]:
            def samples() -> Iterator[Any]:
                slots: dict[str, list[float]] = {name: [] for name in names}
                for word in line.split():
                    name, text = word.split(":")
                    if name == "dense":
                        slots[name].append(float(text))
                    else:
                        slots[name].append(int(text))
                yield list(slots.items())

            return samples

    Reader().run_from_stdin()


if __name__ == "__main__":
    if sys.argv[1:]:
        write(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), TEMPLATES[sys.argv[4]] + "\n")
    else:
        read()
