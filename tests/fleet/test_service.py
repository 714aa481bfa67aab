"""What a server does with each request, tested without sockets or a second process."""

import random

import numpy as np
import pytest
from test_fuzz import ROUNDS, confused, plain

from oarlock import train
from oarlock.fleet import checkpoint, messages
from oarlock.fleet.config import TrainingConfig
from oarlock.fleet.model import Model
from oarlock.fleet.roles import Role, RoleInfo
from oarlock.fleet.service import Service
from oarlock.fleet.shard import Shard
from oarlock.rendezvous import protocol
from oarlock.rendezvous.store.messages import Requester
from oarlock.train import static

pytestmark = pytest.mark.usefixtures("fresh_programs")

DENSE = np.ones(3, "float32").tobytes()
IDS = np.arange(2).tobytes()
ROWS = np.ones((2, 2), "float32").tobytes()


@pytest.fixture
def model():
    """A model with the dense parameter "w" and the sparse table "t"."""
    train.create_parameter([3], name="w")
    static.sparse_embedding(static.data("x", [-1], "int64"), [9, 2], param_attr="t")
    model = Model()
    model.add(static.default_main_program(), train.optimizer.Adam(), {"w", "t"})
    return model


class Trainers:
    """Makes the requests of a job's trainers to its only server, and keeps the answers."""

    def __init__(self, model, mode="async", count=1):
        self.config = TrainingConfig(RoleInfo(Role.SERVER, 0, count, [], ["a:1"]), model, mode)
        self.shard = Shard(model, 0, 1)
        self.service = Service(self.config, checkpoint.Loaded(self.shard), self._keep)
        self.answers = {trainer: [] for trainer in range(count)}
        for trainer in range(count):
            welcome = self.ask(messages.Hello(trainer, 0, self.config.lines()), trainer=trainer)
            assert welcome == messages.Welcome(needs_first_values=True, save_id="")

    def ask(self, operation, *frames, trainer=0):
        """Return the answer to a request, or None if the request must wait."""
        answers = self.answers[trainer]
        before = len(answers)
        self.service.handle(Requester(bytes([trainer]), 1), operation, frames)
        if len(answers) == before:
            return None
        return answers[-1]

    def send_first_values(self):
        assert isinstance(self.ask(messages.SetFirstValues([5]), DENSE), messages.Done)
        return self

    def _keep(self, requester, answer, arrays):
        self.answers[requester.client[0]].append(answer)


def test_damaged_requests_are_answered_or_refused(model):
    trainers = Trainers(model)
    requests = [
        (messages.Hello(0, 0, trainers.config.lines()), []),
        (messages.SetFirstValues([5]), [DENSE]),
        (messages.Fetch(), []),
        (messages.Pull("t"), [IDS]),
        (messages.Push(1, {"w": 0.1, "t": 0.1}), [DENSE, IDS, ROWS]),
        (messages.FinishLoad(True), []),
        (messages.FindMissing(), []),
    ]
    for operation, frames in requests:
        assert not isinstance(trainers.ask(operation, *frames), messages.Refused | None)
    chance = random.Random(0)
    for _ in range(5 * ROUNDS):
        operation, frames = chance.choice(requests)
        if chance.random() < 0.8:
            try:
                operation = protocol.convert(confused(chance, plain(operation)), messages.Operation)
            except protocol.Refusal:
                continue
        cut_frames = [frame[: chance.choice([0, 5, 8, 99, 99, 99])] for frame in frames]
        assert trainers.ask(operation, *cut_frames) is not None
    assert isinstance(trainers.ask(messages.Pull("t"), IDS), messages.Rows)
    assert any(isinstance(answer, messages.Refused) for answer in trainers.answers[0])


@pytest.mark.parametrize(
    ("operation", "frames", "reason"),
    [
        (messages.Hello(0, 0, []), [], "where the trainer has nothing"),
        (messages.SetFirstValues([-1]), [DENSE], "a seed is a whole number"),
        (messages.SetFirstValues([]), [DENSE], "not the model's"),
        (messages.Pull("w"), [IDS], "no sparse table 'w'"),
        (messages.Pull("t"), [bytes(16)], "sorted and distinct"),
        (messages.Push(-1, {"w": 0.1}), [DENSE], "a batch's size"),
        (messages.Push(1, {"w": -0.1}), [DENSE], "a learning rate"),
        (messages.Push(1, {"w": 0.1}), [], "not those that the header names"),
        (
            messages.Push(1, {"w": 0.1, "t": 0.1}),
            [DENSE, IDS, DENSE],
            "12 bytes is no float32[2, 2]",
        ),
        (messages.Save(f"{__file__}/folder"), [], "Not a directory"),
        (messages.Save("a\0b"), [], "null"),
        (messages.PrepareLoad("absent"), [], "has no tables.json"),
    ],
)
def test_bad_input_is_refused_with_its_reason_and_changes_nothing(model, operation, frames, reason):
    trainers = Trainers(model).send_first_values()
    assert reason in trainers.ask(operation, *frames).reason
    assert trainers.shard.dense["w"].weights.tolist() == [1, 1, 1]


@pytest.mark.parametrize("fault", [AttributeError, TypeError, KeyError])
@pytest.mark.parametrize(
    ("method", "operation", "frames"),
    [("step", messages.Push(1, {"w": 0.1}), [DENSE]), ("read", messages.Save("."), [])],
)
def test_a_servers_own_fault_is_not_a_refusal(model, monkeypatch, fault, method, operation, frames):
    def fail(*arguments):
        raise fault("a bug")

    trainers = Trainers(model).send_first_values()
    monkeypatch.setattr(Shard, method, fail)
    with pytest.raises(fault, match="a bug"):
        trainers.ask(operation, *frames)
    assert not any(isinstance(answer, messages.Refused) for answer in trainers.answers[0])


def test_a_sync_step_waits_for_trainers_that_have_neither_left_nor_reached_a_barrier(model):
    trainers = Trainers(model, "sync", count=3).send_first_values()
    assert trainers.ask(messages.Push(1, {"w": 0.1}), DENSE) is None
    assert trainers.ask(messages.FindMissing()) == messages.Missing([1, 2])
    assert trainers.ask(messages.Barrier(), trainer=1) is None
    assert trainers.ask(messages.FindMissing()) == messages.Missing([2])
    trainers.service.leave(2)
    assert trainers.answers[0][-1] == messages.DenseValues(["w"])
    assert trainers.ask(messages.FindMissing(), trainer=1) == messages.Missing([0])


def test_a_fetch_is_refused_once_the_first_values_can_never_come(model):
    trainers = Trainers(model, count=2)
    assert trainers.ask(messages.Fetch(), trainer=1) is None
    trainers.service.leave(0)
    assert "trainer 0 left before" in trainers.answers[1][-1].reason


def test_a_checkpoint_with_some_other_file_in_it_is_refused(model, tmp_path):
    shard = Shard(model, 0, 1)
    checkpoint.save("tables", model, True, lambda place: checkpoint.write_shard(shard, place))
    (path,) = tmp_path.glob("tables/*/0-0.safetensors")
    train.save({"w": np.ones(3)}, path)
    assert "holds no pieces" in Trainers(model).ask(messages.PrepareLoad("tables")).reason
