"""Train the digit classifier with oarlock.train: DataParallel, a sampler and a checkpoint.

    oarlock launch -n 2 examples/digits_layers.py

The model trains on the ranks' GPUs if they have any and CuPy is installed. With --checkpoint FILE,
a restarted job resumes from that file, and ends as if it had never stopped.
"""

import argparse
import math

import numpy as np
from sklearn.datasets import load_digits

import oarlock
from oarlock import train
from oarlock.train import nn

TEST_SAMPLES = 360


def show_curve(losses: list[float], rows: int = 10) -> None:
    """Plot the losses as text on a logarithmic scale, with one column for each epoch."""
    low = math.log(min(losses))
    span = math.log(max(losses)) - low
    grid = [[" "] * len(losses) for _ in range(rows)]
    for epoch, loss in enumerate(losses):
        row = 0
        if span > 0:
            row = round((math.log(loss) - low) / span * (rows - 1))
        grid[row][epoch] = "*"

    print("loss by epoch")
    for row in reversed(range(rows)):
        label = math.exp(low + span * row / (rows - 1))
        print(f"{label:7.3f} |" + "".join(grid[row]).rstrip())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--checkpoint")
    options = parser.parse_args()

    group = oarlock.init()
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images = train.to_tensor(images[order] / 16, "float32")
    labels = train.to_tensor(labels[order])
    train_samples = len(order) - TEST_SAMPLES

    # Each rank gets its own dropout masks. DataParallel gives all ranks the weights of rank 0.
    train.seed(group.rank)
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10)
    model = train.DataParallel(nn.Sequential(*layers))
    adam = train.optimizer.AdamW(0.003, parameters=model.parameters())
    sampler = train.io.DistributedBatchSampler(range(train_samples), 32, shuffle=True)
    checkpoint = None
    losses = []
    if options.checkpoint:
        checkpoint = train.Checkpoint(options.checkpoint, model=model, adam=adam, sampler=sampler)
        losses = checkpoint.restore().get("losses", [])

    # The sampler counts the epochs, so a restored job continues with the right one.
    while sampler.epoch < options.epochs:
        total_loss = 0.0
        for batch in sampler:
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            adam.step()
            adam.clear_grad()
            total_loss += loss.item()
        mean_loss = group.all_reduce(np.array(total_loss / len(sampler)), "avg")
        losses.append(mean_loss.item())
        if checkpoint:
            checkpoint.save(losses=losses)

    model.eval()
    with train.no_grad():
        predictions = model(images[train_samples:]).argmax(1)
        accuracy = (predictions == labels[train_samples:]).mean()
    if group.rank == 0:
        show_curve(losses)
        print(f"test accuracy: {accuracy:.1%} with {group.size} ranks on {train.get_device()}")


if __name__ == "__main__":
    main()
