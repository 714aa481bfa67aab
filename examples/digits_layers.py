"""Train the digit classifier with oarlock.train: DataParallel, a sampler and a checkpoint.

    oarlock launch -n 2 examples/digits_layers.py

It uses the ranks' GPUs if they have any, and CuPy. With --checkpoint FILE it goes on from there
after any restart, as if it had never stopped.
"""

import argparse
import math

import numpy as np
from sklearn.datasets import load_digits

import oarlock
from oarlock import train
from oarlock.train import nn


def show_curve(losses: list[float], rows: int = 10) -> None:
    low, high = math.log(min(losses)), math.log(max(losses))
    levels = [round((math.log(loss) - low) / (high - low or 1) * (rows - 1)) for loss in losses]
    print("loss by epoch")
    for row in reversed(range(rows)):
        label = math.exp(low + (high - low) * row / (rows - 1))
        print(f"{label:7.3f} |" + "".join(" *"[level == row] for level in levels).rstrip())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--checkpoint")
    options = parser.parse_args()

    group = oarlock.init()
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = train.to_tensor(images[order] / 16, "float32"), train.to_tensor(labels[order])
    samples = len(order) - 360  # the rest are for the test

    train.seed(group.rank)
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10)
    model = train.DataParallel(nn.Sequential(*layers))
    adam = train.optimizer.AdamW(0.003, parameters=model.parameters())
    sampler = train.io.DistributedBatchSampler(range(samples), 32, shuffle=True)
    checkpoint, losses = None, []
    if options.checkpoint:
        checkpoint = train.Checkpoint(options.checkpoint, model=model, adam=adam, sampler=sampler)
        losses = checkpoint.restore().get("losses", [])

    while sampler.epoch < options.epochs:
        total = 0.0
        for batch in sampler:
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            adam.step()
            adam.clear_grad()
            total += loss.item()
        losses.append(group.all_reduce(np.array(total / len(sampler)), "avg").item())
        if checkpoint:
            checkpoint.save(losses=losses)

    model.eval()
    with train.no_grad():
        accuracy = (model(images[samples:]).argmax(1) == labels[samples:]).mean()
    if group.rank == 0:
        show_curve(losses)
        print(f"test accuracy: {accuracy:.1%} with {group.size} ranks on {train.get_device()}")


if __name__ == "__main__":
    main()
