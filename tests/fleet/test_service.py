"""What a server does with each request, tested without sockets."""

import random

import numpy as np
import pytest
from test_fuzz import ROUNDS, confused

from oarlock import train
from oarlock.fleet import checkpoint
from oarlock.fleet.model import Model
from oarlock.fleet.roles import Role, RoleInfo
from oarlock.fleet.service import Service
from oarlock.fleet.shard import Shard
from oarlock.fleet.wire import TrainingConfig
from oarlock.rendezvous.store import messages as store
from oarlock.train import static


@pytest.fixture
def model():
    with static.program_guard(program := static.Program(), static.Program()):
        train.create_parameter([3], name="w")
        static.sparse_embedding(static.data("x", [-1], "int64"), [9, 2], param_attr="t")
        (model := Model()).add(program, train.optimizer.Adam(), {"w", "t"})
    return model


def test_a_trainers_requests(model):
    terms = TrainingConfig(RoleInfo(Role.SERVER, 0, 1, [], ["127.0.0.1:1"]), model, "async")
    ids, rows, dense = np.arange(2).tobytes(), bytes(16), bytes(12)
    requests = [
        ["hello", [], 0, 0, terms.lines()],
        ["start", [dense], [5]],
        ["fetch", []],
        ["pull", [ids], "t"],
        ["push", [dense, ids, rows], 1, [["w", 0.1], ["t", 0.1]]],
        ["settle_load", [], True],
        ["missing", []],
    ]
    chance, replies = random.Random(0), []
    service = Service(terms, checkpoint.Loaded(Shard(model, 0, 1)), lambda *r: replies.append(r[1]))
    for request in *requests, *(chance.choice(requests) for _ in range(ROUNDS)), requests[3]:
        operation, frames, *arguments = request
        if len(requests) <= len(replies) < len(requests) + ROUNDS:
            arguments = confused(chance, arguments) if arguments else []
            frames = [frame[: chance.choice([0, 5, 8, 99, 99, 99])] for frame in frames]
        service.handle(store.Requester(b"client", 1), operation, arguments, frames)
    assert replies[-1] == "ok"
    assert "refused" in replies
