"""The rules for saving and restoring a state, without ranks."""

import collections
import dataclasses
import enum
import random
import threading

import numpy as np
import pytest

import oarlock
from oarlock import train
from oarlock.recovery import generators, packing
from oarlock.recovery.comparison import Differences
from oarlock.recovery.journal import Journal
from oarlock.recovery.parts.base import Digest
from oarlock.recovery.sharing import Arrival, choose_step
from oarlock.recovery.state import State


def committed(**values):
    journal = Journal(State(0, values))
    journal.commit(0)
    return journal, journal.state


@dataclasses.dataclass
class Meter:
    total: float
    history: list


class Phase(enum.Enum):
    WARM = 1
    COOL = 2


def test_outside_a_job_the_function_is_simply_called():
    def function(state):
        state.step += 1
        return state.step, state.function

    assert oarlock.recover(function, step=np.int64(4), function="any name") == (5, "any name")


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="step"):
        oarlock.recover(print)
    with pytest.raises(TypeError, match=r"must be an int, not 0.5"):
        oarlock.recover(print, step=0.5)
    with pytest.raises(TypeError, match="needs a function"):
        oarlock.recover(None, step=0)
    with pytest.raises(TypeError, match=r"state.lock cannot be copied"):
        committed(lock=threading.Lock())
    with pytest.raises(
        TypeError, match=r"state.models .* Linear, which needs a keyword of its own"
    ):
        committed(models=[train.nn.Linear(1, 1)])


def test_a_rollback_restores_the_scripts_own_objects():
    array, meter, recent = np.zeros(3), Meter(0.0, [np.ones(2)]), collections.deque([1], 2)
    inner = meter.history[0]
    rng = random.Random(0)
    journal, state = committed(
        array=array, meter=meter, recent=recent, rng=rng, n=1, phase=Phase.WARM, f=lambda: 7
    )
    drawn = rng.random()
    array += 1
    inner *= 5
    meter.total = 3
    meter.history.append(2)
    recent.extend([2, 3])
    state.array = None
    state.n = [2]
    state.phase = Phase.COOL
    state.new = 1
    journal.roll_back()
    assert journal.step == 0
    assert state.array is array
    assert (array.tolist(), inner.tolist()) == ([0, 0, 0], [1, 1])
    assert (meter.total, len(meter.history), list(recent)) == (0, 1, [1])
    assert meter.history[0] is inner
    assert (state.n, state.phase, Phase.WARM.value, state.f()) == (1, Phase.WARM, 1, 7)
    assert not hasattr(state, "new")
    assert rng.random() == drawn


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"x": x}])
def test_a_large_array_that_has_changed_is_restored_or_given_up(order, wrap):
    large = np.zeros((300, 200), order=order)
    journal, _ = committed(value=wrap(large))
    large[:100] += 1
    journal.roll_back()
    assert journal.step is None

    journal.copies_all = True
    journal.commit(1)
    large += 1
    journal.roll_back()
    assert (journal.step, large.sum()) == (1, 100 * 200)


def test_gradients_that_add_up_over_steps_are_no_commit():
    model = train.nn.Linear(2, 1)
    optimizer = train.optimizer.SGD(0.1, model.parameters())
    journal, _ = committed(model=model, optimizer=optimizer)
    assert not journal.has_pending_gradients()
    model(train.ones([1, 2])).sum().backward()
    assert journal.has_pending_gradients()
    model.eval()
    journal.roll_back()
    assert (journal.step, model.training, model.weight.grad) == (0, True, None)
    model(train.ones([1, 2])).sum().backward()
    optimizer.step()
    assert not journal.has_pending_gradients()
    assert journal.find_spoilt() == ["model", "optimizer"]


def test_digests_ignore_order_but_no_element():
    array = np.arange(50_001, dtype=np.float32)
    expected = packing.digest({"a": {"x", "y"}, "b": array}, {})
    assert packing.digest({"b": array.copy(), "a": {"y", "x"}}, {}) == expected
    for index in 0, 12_345, 50_000:
        changed = array.copy()
        changed[index] += 1
        assert packing.digest({"a": {"x", "y"}, "b": changed}, {}) != expected
    array[[10, 20]] = array[[20, 10]]
    assert packing.digest({"a": {"x", "y"}, "b": array}, {}) != expected


def test_only_state_that_stays_unequal_counts_as_sharded():
    found = Differences(began_unequal={"model", "shard"})
    assert "state.model differs" in found.refusal()
    found.compare([{"model": Digest("a"), "loss": Digest(loose=rank)} for rank in "01"])
    assert (found.refusal(), found.drifted) == ("", {"loss"})
    found.compare([{"shard": Digest(loose=rank)} for rank in "01"])
    assert "state.shard differs" in found.refusal()


def test_a_single_survivor_gives_only_arrays_that_were_equal_after_a_change():
    def state(weights, late):
        return {"weights": Digest(weights, "", True), "late": Digest(late, "", True)}

    found = Differences.at_start([state("zeros", "zeros")] * 2)
    found.compare([state("a", "zeros")] * 2)
    assert not found.refusal_of_single(state("b", "zeros"))
    assert "state.late may be sharded" in found.refusal_of_single(state("b", "c"))
    found.compare([state("b", "c")] * 2)
    assert not found.refusal_of_single(state("d", "e"))


def test_the_highest_step_wins_except_on_gpus():
    for uses_gpu, expected in (False, 8), (True, 7):
        assert choose_step([Arrival(step, {}, {}, uses_gpu) for step in (7, None, 8)]) == expected
    assert choose_step([Arrival(None, {}, {}, False)]) is None


def test_a_seed_that_the_script_sets_later_is_respected():
    train.seed(1)
    streams = generators.Streams({}, 0)
    streams.follow(streams.own_origins, set(), 0)
    train.seed(2)
    streams.advance(1)
    drawn = train.rand([3]).tolist()
    train.seed(2)
    assert drawn == train.rand([3]).tolist()
