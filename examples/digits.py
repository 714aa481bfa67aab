"""Train a small network on scikit-learn's handwritten digits, data-parallel, in plain NumPy.

    oarlock launch -n 2 examples/digits.py

Each rank computes the gradient of its share of a batch, and one all-reduce sums them. At the end
rank 0 repeats the training alone, to show that the ranks arrived at the same weights.
"""

import argparse
import sys
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from tqdm import tqdm

import oarlock

Array = NDArray[np.float64]
Data = tuple[Array, NDArray[np.int64]]

SHAPES = [(64, 64), (64,), (64, 10), (10,)]
BATCH, RATE, MOMENTUM = 64, 0.05, 0.9


def load() -> tuple[Data, Data]:
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    train, test = order[360:], order[:360]
    return (images[train] / 16, labels[train]), (images[test] / 16, labels[test])


def layers(flat: Array) -> list[Array]:
    """Views into one flat array, so that a single all-reduce covers the whole model."""
    ends = np.cumsum([np.prod(shape) for shape in SHAPES])
    return [
        part.reshape(shape) for part, shape in zip(np.split(flat, ends[:-1]), SHAPES, strict=True)
    ]


def forward(weights: Array, images: Array) -> tuple[Array, Array]:
    w1, b1, w2, b2 = layers(weights)
    hidden = np.maximum(images @ w1 + b1, 0)
    return hidden, hidden @ w2 + b2


def gradient(weights: Array, images: Array, labels: NDArray[np.int64]) -> Array:
    """Of the cross-entropy summed over the samples, so that uneven shares add up correctly."""
    hidden, logits = forward(weights, images)
    error = np.exp(logits - logits.max(axis=1, keepdims=True))
    error /= error.sum(axis=1, keepdims=True)
    error[np.arange(len(labels)), labels] -= 1
    back = (error @ layers(weights)[2].T) * (hidden > 0)
    parts = images.T @ back, back.sum(axis=0), hidden.T @ error, error.sum(axis=0)
    return np.concatenate([part.ravel() for part in parts])


def train(
    data: Data, epochs: int, rank: int, size: int, total: Callable[[Array], Array], bar: bool
) -> Array:
    images, labels = data
    random = np.random.default_rng(1)  # the same on every rank: same start, same batches
    weights = random.normal(0, 0.1, sum(np.prod(shape) for shape in SHAPES))
    velocity = np.zeros_like(weights)
    for _ in tqdm(range(epochs), f"training on {size} ranks", unit="epoch", disable=not bar):
        for batch in np.array_split(random.permutation(len(labels)), len(labels) // BATCH):
            mine = batch[rank::size]
            summed = total(gradient(weights, images[mine], labels[mine]))
            velocity = MOMENTUM * velocity + summed / len(batch)
            weights -= RATE * velocity
    return weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=200)
    epochs = parser.parse_args().epochs

    group = oarlock.init()
    data, (test_images, test_labels) = load()
    weights = train(data, epochs, group.rank, group.size, group.all_reduce, bar=group.rank == 0)
    if group.rank == 0:
        accuracy = np.mean(forward(weights, test_images)[1].argmax(axis=1) == test_labels)
        alone = train(data, epochs, 0, 1, lambda summed: summed, bar=False)
        difference = np.abs(weights - alone).max()
        print(f"backend: {group.backend}, ranks: {group.size}")
        print(f"test accuracy: {accuracy:.1%} on {len(test_labels)} images")
        print(f"largest difference from the weights of one rank: {difference:.1e}")
        if difference > 1e-9:
            sys.exit("the ranks' weights differ from one rank's by more than rounding")


if __name__ == "__main__":
    main()
