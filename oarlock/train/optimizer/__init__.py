"""Optimizers with Paddle's defaults and numerics, for eager and static mode."""

from oarlock.train.optimizer import lr
from oarlock.train.optimizer.algorithms import SGD, Adagrad, Adam, AdamW, Momentum
from oarlock.train.optimizer.base import Optimizer

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Momentum", "Optimizer", "lr"]
