"""The kinds of trial, and how often each is chosen."""

import random

from soak.trials.elastic import ElasticTrial
from soak.trials.endurance import EnduranceTrial
from soak.trials.mpi import MpiTrial
from soak.trials.network import NetworkRecoveryTrial, NetworkRestartTrial
from soak.trials.pools import PoolTrial
from soak.trials.pytorch import PyTorchTrial
from soak.trials.recovery import RecoveryTrial
from soak.trials.restarts import RestartTrial
from soak.trials.servers import ServerTrial

_TABLE = [
    ("restarts", RestartTrial, 50),
    ("recovery", RecoveryTrial, 14),
    ("elastic", ElasticTrial, 3),
    ("pools", PoolTrial, 10),
    ("servers", ServerTrial, 8),
    ("mpi", MpiTrial, 8),
    ("pytorch", PyTorchTrial, 4),
    ("network-restarts", NetworkRestartTrial, 3),
    ("network-recovery", NetworkRecoveryTrial, 2.5),
    ("endurance", EnduranceTrial, 0.5),
]
KINDS = {name: kind for name, kind, _ in _TABLE}


def choose_kind(seed):
    # The trial's own generator has the plain seed, and must not repeat this draw.
    (name,) = random.Random(f"kind {seed}").choices(list(KINDS), [row[2] for row in _TABLE])
    return name
