"""Checks that a saved inference model computes what its program did."""

from unittest import mock

import numpy as np
import pytest
from harness import ROOT
from op_cases import CASES, assert_close, build, draw, run

import oarlock
from oarlock import fleet, train
from oarlock.fleet import checkpoint
from oarlock.graph.program import unique_name_guard
from oarlock.train import inference, nn, static

FEED = {"user": np.array([3, -(2**60), 99]), "item": np.array([4, 4, 5])}


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guard = static.program_guard(static.Program(), static.Program())
    with guard, static.scope_guard(static.Scope()), unique_name_guard():
        yield


def load_and_run(folder, feed):
    with static.scope_guard(static.Scope()):
        program, names, fetches = static.load_inference_model(folder)
        assert names == list(feed)
        return run(program, feed, fetches)


def test_every_op_can_be_saved():
    for op, example in CASES.values():
        program, feed, (output, *_) = build(op, example, draw(example))
        static.save_inference_model("model", list(feed), output, program=program)
        assert_close(load_and_run("model", feed), run(program.clone(True), feed, [output]))


def train_two_towers():
    """Train two towers that share a table, and return the output of the first."""
    fleet.init()
    shared = train.ParamAttr("table")
    user, item = (
        static.sparse_embedding(static.data(name, [-1], "int64"), [10, 4], param_attr=shared)
        for name in FEED
    )
    tower = static.fc(nn.functional.dropout(user), 4, activation="tanh")
    fleet.distributed_optimizer(train.optimizer.Adam(0.1)).minimize((tower * item).mean())
    static.Executor().run(static.default_startup_program())
    static.Executor().run(feed=FEED)
    return tower


@pytest.mark.parametrize("with_checkpoint", [False, True])
def test_a_model_has_only_what_its_results_need(with_checkpoint):
    tower = train_two_towers()
    if with_checkpoint:
        fleet.save("model", ["user"], [tower])
    else:
        static.save_inference_model("model", "user", tower)
    feed = {"user": np.array([3, 12345, 99])}  # One of these rows has never been trained.
    expected = run(static.default_main_program().clone(for_test=True), FEED | feed, [tower])
    assert_close(load_and_run("model", feed), expected)


@pytest.mark.parametrize(("mode", "result"), [("upscale_in_train", 8), ("downscale_in_infer", 6)])
def test_a_model_with_dropout_draws_no_random_numbers(mode, result):
    y = nn.functional.dropout(static.data("x", [-1]), 0.25, mode=mode)
    static.save_inference_model("model", "x", y)
    program, _, fetches = static.load_inference_model("model")
    assert not any(operator.op.random for operator in program.global_block().ops)
    assert run(program, {"x": [8]}, fetches) == [result]


def test_a_save_that_fails_at_its_end_leaves_a_model_and_a_checkpoint(monkeypatch):
    tower = train_two_towers()
    fleet.save("model", ["user"], [tower])
    expected = load_and_run("model", {"user": FEED["user"]})
    monkeypatch.setattr(checkpoint, "write_file", mock.Mock(side_effect=OSError("no space")))
    with pytest.raises(OSError, match="no space"):
        fleet.save("model", ["user"], [tower])
    assert_close(load_and_run("model", {"user": FEED["user"]}), expected)
    fleet.load_model("model")


def test_batch_norm_is_saved_with_its_running_statistics():
    y = nn.BatchNorm1D(2)(static.data("x", [-1, 2]))
    static.Executor().run(static.default_startup_program())
    static.Executor().run(feed={"x": [[1, 2], [5, 9]]})
    static.save_inference_model("model", "x", y)
    expected = run(static.default_main_program().clone(for_test=True), {"x": [[3, 3]]}, [y])
    assert 1 < expected[0].min() < expected[0].max() < 2.9
    assert_close(load_and_run("model", {"x": [[3, 3]]}), expected)
    ops = {each["op"] for each in train.load("model/inference.safetensors")["ops"]}
    assert not ops & {"sum", "where"}  # The batch's own statistics are left out.


def test_the_default_program_is_that_of_the_results():
    static.data("x", [1])
    with static.program_guard(static.Program()):
        x = static.data("x", [1])
        y = x + 1
    static.save_inference_model("model", x, y)
    assert load_and_run("model", {"x": [4]}) == [5]


def test_a_computed_variable_can_be_fed():
    hidden = static.data("x", [-1]) + 1
    static.save_inference_model("model", [hidden], [hidden * 2])
    assert load_and_run("model", {hidden.name: [4]})[0].tolist() == [8]


def test_a_mistake_is_named():
    tower = train_two_towers()
    with pytest.raises(ValueError, match="depend on 'user'; add it to the feeds"):
        static.save_inference_model("model", ["item"], tower)
    with pytest.raises(oarlock.Error, match=r"model has no inference\.safetensors"):
        static.load_inference_model("model")
    fleet.save_inference_model(None, "model", ["user"], tower)
    fleet.save_persistables(None, "model")
    with pytest.raises(oarlock.Error, match="save no other checkpoint into it"):
        static.load_inference_model("model")
    train.save({"inference_format": 2}, "model/inference.safetensors")
    with pytest.raises(oarlock.Error, match="later release"):
        static.load_inference_model("model")


def test_a_pickle_in_place_of_a_model_runs_no_code(tmp_path):
    (tmp_path / "inference.safetensors").write_bytes(b"\x80\x02cos\nmkdir\n(Vmade\ntR.")
    with pytest.raises(oarlock.Error, match="mkdir"):
        static.load_inference_model(tmp_path)
    assert not (tmp_path / "made").exists()


def test_every_op_is_in_a_stored_model():
    """A released op can never change, so a new op needs a new sample in tests/data."""
    paths = (ROOT / "tests" / "data").glob("inference-*/inference.safetensors")
    stored = {each["op"] for path in paths for each in train.load(path)["ops"]}
    assert stored == inference._known_ops().keys()


@pytest.mark.parametrize("name", ["inference-1", "inference-1-ops"])
def test_a_model_of_format_1_still_runs(name):
    """The first has a table in a checkpoint. The second has each op of the format's first release.

    Users have such files, so if this fails, mend the code and leave the files as they are.
    """
    folder = ROOT / "tests" / "data" / name
    stored = train.load(folder / "example.safetensors", return_numpy=True)
    assert_close(load_and_run(folder, stored["feed"]), stored["results"], 1e-5)
