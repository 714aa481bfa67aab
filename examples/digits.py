"""Train a small network on scikit-learn's handwritten digits, data-parallel, in plain NumPy.

    oarlock launch -n 2 examples/digits.py

Each rank computes the gradient of its share of a batch, and one all-reduce sums those gradients. At
the end, rank 0 repeats the training alone, to show that a single rank arrives at the same weights.
"""

import argparse
import sys
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from tqdm import tqdm

import oarlock

Array = NDArray[np.float64]

SHAPES = [(64, 64), (64,), (64, 10), (10,)]  # the weights and the bias of each of the two layers
SIZES = [np.prod(shape) for shape in SHAPES]
TEST_SAMPLES = 360
BATCH_SIZE = 64  # for all ranks together
LEARNING_RATE = 0.05
MOMENTUM = 0.9


class Data(NamedTuple):
    images: Array
    labels: NDArray[np.int64]


def load() -> tuple[Data, Data]:
    """Return the training set and the test set, with pixel values from 0 to 1."""
    images, labels = load_digits(return_X_y=True)
    images = images / 16
    order = np.random.default_rng(0).permutation(len(labels))
    train_rows = order[TEST_SAMPLES:]
    test_rows = order[:TEST_SAMPLES]
    return Data(images[train_rows], labels[train_rows]), Data(images[test_rows], labels[test_rows])


def unpack(weights: Array) -> list[Array]:
    """Return a view of each parameter.

    All parameters are stored in one flat array, so that one all-reduce covers the whole model.
    """
    parts = np.split(weights, np.cumsum(SIZES)[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, SHAPES, strict=True)]


def forward(weights: Array, images: Array) -> tuple[Array, Array]:
    """Return the hidden layer's activations and the logits."""
    w1, b1, w2, b2 = unpack(weights)
    hidden = np.maximum(images @ w1 + b1, 0)
    return hidden, hidden @ w2 + b2


def compute_gradient(weights: Array, images: Array, labels: NDArray[np.int64]) -> Array:
    """Return the gradient of the cross-entropy, as one flat array like `weights`.

    The loss is the sum over the samples, not their mean. The ranks' gradients then add up correctly
    even if the ranks have different numbers of samples.
    """
    _, _, w2, _ = unpack(weights)
    hidden, logits = forward(weights, images)
    # The gradient of the logits is their softmax minus the one-hot labels.
    d_logits = np.exp(logits - logits.max(axis=1, keepdims=True))
    d_logits /= d_logits.sum(axis=1, keepdims=True)
    d_logits[np.arange(len(labels)), labels] -= 1
    d_hidden = np.where(hidden > 0, d_logits @ w2.T, 0)
    parts = images.T @ d_hidden, d_hidden.sum(axis=0), hidden.T @ d_logits, d_logits.sum(axis=0)
    return np.concatenate([part.ravel() for part in parts])


def train(data: Data, epochs: int, group: oarlock.Group, show_progress: bool) -> Array:
    """Train on the ranks of `group`, and return the weights, which are the same on all of them."""
    # Every rank uses the same seed, so all get the same initial weights and the same batches.
    random = np.random.default_rng(1)
    weights = random.normal(0, 0.1, sum(SIZES))
    velocity = np.zeros_like(weights)
    samples = len(data.labels)
    title = f"training on {group.size} ranks"
    for _ in tqdm(range(epochs), title, unit="epoch", disable=not show_progress):
        for batch in np.array_split(random.permutation(samples), samples // BATCH_SIZE):
            share = batch[group.rank :: group.size]
            gradient = compute_gradient(weights, data.images[share], data.labels[share])
            group.all_reduce(gradient)
            velocity = MOMENTUM * velocity + gradient / len(batch)
            weights -= LEARNING_RATE * velocity
    return weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=200)
    epochs = parser.parse_args().epochs

    group = oarlock.init()
    train_data, test_data = load()
    weights = train(train_data, epochs, group, show_progress=group.rank == 0)
    if group.rank != 0:
        return

    _, logits = forward(weights, test_data.images)
    accuracy = np.mean(logits.argmax(axis=1) == test_data.labels)
    weights_alone = train(train_data, epochs, group.subgroup([0]), show_progress=False)
    difference = np.abs(weights - weights_alone).max()
    print(f"backend: {group.backend}, ranks: {group.size}")
    print(f"test accuracy: {accuracy:.1%} on {len(test_data.labels)} images")
    print(f"largest difference from the weights of one rank: {difference:.1e}")
    if difference > 1e-9:
        sys.exit("the ranks' weights differ from one rank's by more than rounding")


if __name__ == "__main__":
    main()
