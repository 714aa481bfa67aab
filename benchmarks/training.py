"""oarlock.train against PyTorch's DDP and Paddle's DataParallel."""

from dataclasses import replace
from functools import partial

from benchmarks.launchers import OARLOCK, PADDLE, TORCHRUN, Launcher
from benchmarks.race import race, run, show

MODELS = [(10, (10, 10, 1), 0.2), (64, (784, 1024, 1024, 10), 0.6)]


def measure(batch: int, widths: tuple[int, ...], each: Launcher) -> list[float]:
    return run(each.command(2, "train_step.py", each.family, batch, *widths)).result


def step() -> None:
    contestants = [OARLOCK, replace(TORCHRUN, name="PyTorch"), PADDLE]
    for batch, widths, target in MODELS:
        samples = race(contestants, partial(measure, batch, widths), rounds=5)
        model = f"{'-'.join(map(str, widths))} at batch {batch}, 2 ranks"
        for index, (title, unit, limit) in enumerate(
            [
                (f"An Adam step of {model}", "us", f"at most {target}x the faster"),
                ("A rank's peak memory", "MB", "at most 1x"),
                ("Of that, after the imports", "MB", "at most 1x"),
            ]
        ):
            show(
                title, unit, {k: [row[index] for row in rows] for k, rows in samples.items()}, limit
            )
