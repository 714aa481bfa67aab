"""Runs the ranking models of a PaddleRec checkout on oarlock, and compares them with real Paddle.

usage: python tests/paddlerec.py CHECKOUT [MODEL...]

Each model goes through PaddleRec's own tools/trainer.py with its config.yaml and sample data:

1. Under `python -m oarlock.compat`, for one epoch, with nothing changed but the folder for output.
2. On real Paddle and on oarlock for some steps, whose losses must agree. The two draw different
   random numbers, so these runs are wrapped. Each parameter gets the first values that Paddle drew
   for it. Dropout layers take their masks from one seeded NumPy generator, and readers that shuffle
   find the generators of Python and NumPy seeded.
"""

import multiprocessing
import os
import random
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

MODELS = """
    dnn wide_deep deepfm fm dcn logistic_regression dlrm din
    bst dcn_v2 deepfefm flen gatenet iprec dmr difm ffm
""".split()  # noqa: SIM905
STEPS = 8
# These models have batch norms and batches of two or four samples. That magnifies rounding: on
# Paddle itself, dlrm's fifth loss changes severalfold if the first weights move by one unit in the
# last place. So they are compared at a larger batch size.
BATCH_SIZES = {"dlrm": 40, "difm": 40}
IN_FLOAT64 = {"dlrm"}  # Even at that size, its rounding in float32 comes near the tolerance.
SECONDS_FOR_STEPS = 1200  # Paddle hangs if its loader fails.
TOLERANCE = 1e-3  # of a loss's difference, relative to Paddle's loss


class EnoughSteps(Exception):
    """Ends a wrapped run of the trainer."""


def trainer_words(checkout, model, epochs):
    config = checkout / "models" / "rank" / model / "config.yaml"
    options = [f"runner.epochs={epochs}", "runner.model_save_path=output"]
    return [str(checkout / "tools" / "trainer.py"), "-m", str(config), "-o", *options]


def share_first_values(paddle, folder, is_real):
    """Have real Paddle store each parameter's first values, and oarlock take them, in order."""
    made = []

    def wrap(create):
        def wrapper(*arguments, **options):
            parameter = create(*arguments, **options)
            if parameter is not None:
                made.append(parameter)
            return parameter

        return wrapper

    paddle.create_parameter = wrap(paddle.create_parameter)
    paddle.nn.Layer.create_parameter = wrap(paddle.nn.Layer.create_parameter)
    make_loader = paddle.io.DataLoader

    # The trainer makes its loader once the model is complete.
    def share_and_make_loader(*arguments, **options):
        if is_real:
            np.savez(folder / "first.npz", *[each.numpy() for each in made])
        else:
            for each, values in zip(made, np.load(folder / "first.npz").values(), strict=True):
                each.set_value(values)
        random.seed(0)
        np.random.seed(0)
        return make_loader(*arguments, **options)

    paddle.io.DataLoader = share_and_make_loader


def use_float64(paddle):
    """Make every parameter and every tensor of floats from `to_tensor` a float64 one."""

    def wrap(create):
        def wrapper(*arguments, **options):
            return create(*arguments, **options | {"dtype": "float64"})

        return wrapper

    paddle.create_parameter = wrap(paddle.create_parameter)
    paddle.nn.Layer.create_parameter = wrap(paddle.nn.Layer.create_parameter)
    to_tensor = paddle.to_tensor

    def to_wide_tensor(*arguments, **options):
        tensor = to_tensor(*arguments, **options)
        if tensor.dtype == paddle.float32:
            return tensor.astype("float64")
        return tensor

    paddle.to_tensor = to_wide_tensor


def share_dropout(paddle):
    generator = np.random.default_rng(0)

    def forward(layer, x):
        factors = (generator.random(x.shape) >= layer.p) / (1 - layer.p)
        return x * paddle.to_tensor(factors.astype("float32"))

    paddle.nn.Dropout.forward = forward


def record_losses(paddle, side, checkout, model, folder):
    """Run the trainer for some steps, and store the losses. This has a process of its own."""
    os.chdir(folder)
    log = os.open(f"{side}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    # The trainer abandons an iterator of its loader, whose thread in real Paddle goes on reading.
    # Many readers then mix up two samples, unless threads take turns only when they wait.
    sys.setswitchinterval(SECONDS_FOR_STEPS)
    if model in IN_FLOAT64:
        use_float64(paddle)
    share_first_values(paddle, folder, is_real=side == "paddle")
    share_dropout(paddle)
    losses = []
    backward = paddle.Tensor.backward

    def note_and_backward(loss):
        losses.append(loss.item())
        if len(losses) == STEPS:
            raise EnoughSteps
        backward(loss)

    paddle.Tensor.backward = note_and_backward
    sys.argv = trainer_words(checkout, model, epochs=STEPS)
    if model in BATCH_SIZES:
        sys.argv.append(f"runner.train_batch_size={BATCH_SIZES[model]}")
    sys.path.insert(0, str(checkout / "tools"))
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except EnoughSteps:
        np.save(f"{side}.npy", losses)


def serve(side, checkout, work):
    """Record the losses of each model that standard input names, and then print its name.

    This uses whichever `paddle` the process finds, and spares each model the slow import.
    """
    import paddle

    for model in map(str.strip, sys.stdin):
        arguments = paddle, side, Path(checkout), model, Path(work, model)
        process = multiprocessing.get_context("fork").Process(target=record_losses, args=arguments)
        process.start()
        process.join(SECONDS_FOR_STEPS)
        process.kill()
        print(model, flush=True)


def start_server(side, checkout, work):
    command = [sys.executable, __file__, "--serve", side, checkout, work]
    if side == "oarlock":
        command[1:1] = ["-m", "oarlock.compat"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def last_line(text):
    return text.strip().rpartition("\n")[2]


def check(checkout, model, folder):
    """Return whether a model passes, and what to print about it."""
    command = [sys.executable, "-m", "oarlock.compat", *trainer_words(checkout, model, epochs=1)]
    plain = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if plain.returncode or not (folder / "output/0/rec.pdparams").exists():
        return False, f"does not run: {last_line(plain.stderr)}"
    for side in "paddle", "oarlock":
        if not (folder / f"{side}.npy").exists():
            reason = last_line((folder / f"{side}.log").read_text())
            return False, f"runs, but gave no losses on {side}: {reason}"
    theirs = np.load(folder / "paddle.npy")
    ours = np.load(folder / "oarlock.npy")
    difference = np.max(np.abs(ours - theirs) / np.abs(theirs))
    text = f"runs; loss {theirs[0]:.5f} to {theirs[-1]:.5f}; largest difference {difference:.0e}"
    return bool(difference < TOLERANCE), text


def main(checkout, *models):
    checkout = Path(checkout).resolve()
    if not (checkout / "tools" / "trainer.py").exists():
        sys.exit(f"{checkout} has no tools/trainer.py; give a checkout of PaddlePaddle/PaddleRec")
    models = models or MODELS
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # The checkout stays as it is.
    os.environ.update(FLAGS_enable_pir_api="0")  # The trainer sets this before it imports Paddle.
    passed = 0
    with (
        tempfile.TemporaryDirectory() as work,
        start_server("paddle", checkout, work) as real,
        start_server("oarlock", checkout, work) as ours,
    ):
        for model in models:
            Path(work, model).mkdir()
            for server in real, ours:
                print(model, file=server.stdin, flush=True)
                if not server.stdout.readline():
                    sys.exit("a process that records losses has ended; its error is above")
            is_good, text = check(checkout, model, Path(work, model))
            shutil.rmtree(Path(work, model))  # A model's files can take gigabytes.
            passed += is_good
            print(f"{'ok' if is_good else 'FAILED':6} {model:20} {text}", flush=True)
    print(f"{passed} of {len(models)} models run, and agree with Paddle over {STEPS} steps")
    sys.exit(passed < len(models))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if sys.argv[1] == "--serve":
        serve(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
