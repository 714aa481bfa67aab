"""Time training steps: oarlock.train against the frameworks, and PyTorch's on oarlock's backend."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from benchmarks.harness import run, show, take_turns
from benchmarks.launchers import OARLOCK, OARLOCK_WITH_TORCH, PADDLE, TORCHRUN, Launcher


class Model(NamedTuple):
    """An MLP to train."""

    widths: tuple[int, ...]
    batch: int
    target: float  # the largest acceptable ratio to the faster framework's time


MODELS = [
    Model(widths=(10, 10, 1), batch=10, target=0.2),
    Model(widths=(784, 1024, 1024, 10), batch=64, target=0.6),
]

# What one run of programs/train_step.py reports, by name.
Figures = dict[str, float]


def measure(model: Model, launcher: Launcher) -> Figures:
    command = launcher.command(2, "train_step.py", launcher.library, model.batch, *model.widths)
    return run(command).result


def select(samples: dict[Launcher, list[Figures]], name: str) -> dict[Launcher, list[float]]:
    """Keep only the figure of this name from each run."""
    selected = {}
    for launcher, runs in samples.items():
        selected[launcher] = [figures[name] for figures in runs]
    return selected


def step() -> None:
    launchers = [OARLOCK, replace(TORCHRUN, name="PyTorch"), PADDLE]
    for model in MODELS:
        samples = take_turns(launchers, partial(measure, model), rounds=5)
        widths = "-".join(map(str, model.widths))
        title = f"An Adam step of {widths} at batch {model.batch}, 2 ranks"
        show(title, "us", select(samples, "step_us"), f"at most {model.target}x the faster")
        show("A rank's peak memory", "MB", select(samples, "peak_mb"), "at most 1x")
        show("Of that, after the imports", "MB", select(samples, "growth_mb"), "at most 1x")


def ddp() -> None:
    compare_with_gloo("ddp", "A DDP step")


def pipeline() -> None:
    compare_with_gloo("pipeline", "A 1F1B pipeline step")


def compare_with_gloo(kind: str, title: str) -> None:
    """Time a step of PyTorch's on the `oarlock` backend and on Gloo, for MLPs of two widths."""
    command = OARLOCK_WITH_TORCH.command(
        2, "torch_step.py", kind, 64, 1024, flags="--preload torch._dynamo"
    )
    for width, backends in run(command).result.items():
        samples = {replace(OARLOCK, name=name): times for name, times in backends.items()}
        show(f"{title} of an MLP of width {width}, 2 ranks", "us", samples, "at most 0.6x Gloo")
