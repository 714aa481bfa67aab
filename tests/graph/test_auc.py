"""Checks `static.auc`, and Paddle's way to read and reset its counts."""

import numpy as np
import pytest

from oarlock.graph.program import unique_name_guard
from oarlock.train import static


@pytest.fixture(autouse=True)
def programs():
    guard = static.program_guard(static.Program(), static.Program())
    with guard, static.scope_guard(static.Scope()), unique_name_guard():
        yield


def build(**options):
    outputs = static.auc(static.data("p", [-1, 2]), static.data("y", [-1, 1], "int64"), **options)
    static.Executor().run(static.default_startup_program())
    return outputs


def step(fetches, scores, labels):
    p = np.stack([1 - scores, scores], 1).astype("float32")
    return static.Executor().run(feed={"p": p, "y": labels[:, None]}, fetch_list=fetches)


def by_pairs(scores, labels):
    differences = scores[labels == 1][:, None] - scores[labels == 0]
    return (np.sign(differences).mean() + 1) / 2


@pytest.mark.parametrize("slide_steps", [0, 1, 3])
def test_the_auc_is_the_share_of_pairs_in_order(slide_steps):
    total, recent, _ = build(num_thresholds=16, slide_steps=slide_steps)
    random = np.random.default_rng(0)
    scores = random.integers(17, size=(6, 40)) / 16
    labels = (random.random((6, 40)) < scores).astype("int64")
    for stop in range(1, 7):
        start = max(0, stop - (slide_steps or stop))
        expected = [by_pairs(scores[at:stop], labels[at:stop]) for at in (0, start)]
        assert step([total, recent], scores[stop - 1], labels[stop - 1]) == pytest.approx(expected)


def test_a_tensor_from_the_scope_follows_the_counts_and_resets_them():
    total, _, (_, _, positives, negatives) = build(num_thresholds=2)
    tensors = [static.global_scope().var(each.name).get_tensor() for each in (positives, negatives)]
    assert step(total, np.array([1, 0.2, 0.6, 0.6]), np.array([1, 0, 0, -1])) == [1]
    assert [np.array(each).tolist() for each in tensors] == [[[0, 0, 1]], [[1, 1, 0]]]
    for each in tensors:
        each.set(np.zeros(each._get_dims(), "int64"))
    assert step(total, np.array([0.2, 0.9]), np.array([1, 0])) == [0]


def test_a_scope_takes_a_new_name():
    scope = static.Scope()
    scope.var("new").get_tensor().set(np.arange(2))
    assert np.array(scope.find_var("new").get_tensor()).tolist() == [0, 1]


@pytest.mark.parametrize("score", [1.5, -0.1, np.nan])
def test_a_score_must_be_a_probability(score):
    with pytest.raises(ValueError, match="probabilities from 0 to 1"):
        step(build()[0], np.array([score]), np.array([1]))


def test_several_places_would_lose_counts_and_are_refused():
    build()
    program = static.CompiledProgram(static.default_main_program())
    with pytest.raises(ValueError, match="one place"):
        program.with_data_parallel(places=static.cpu_places(2))


def test_an_input_may_be_declared_again_but_not_changed():
    assert static.data("x", [None, 2]) is static.data("x", [-1, 2], "float32")
    for shape, dtype in ([-1, 3], "float32"), ([-1, 2], "int64"):
        with pytest.raises(ValueError, match=r"has the input x: float32\[-1, 2\] already"):
            static.data("x", shape, dtype)
