"""These tests check Paddle's files without Paddle. compat/test_beside_paddle.py checks with it."""

import errno
import os
import pickle
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from harness import ROOT

import oarlock
from oarlock import train
from oarlock.train import nn, optimizer

NAMES = "StructuredToParameterName@@"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pdparams"


class Call:
    """Unpickling this calls a function."""

    def __init__(self, function, *arguments):
        self.call = (function, arguments)

    def __reduce__(self):
        return self.call


def step(model, trainer):
    model(train.ones([1, 2])).square().backward()
    trainer.step()
    trainer.clear_grad()


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_a_value_comes_back_as_from_oarlocks_own_format(path, protocol):
    dtypes = [*"?bBhHiIlLefd", ">f4", ml_dtypes.bfloat16]
    value = {
        "arrays": [np.arange(6).reshape(2, 3).T.astype(each) for each in dtypes],
        "pair": ("a name", np.zeros((0, 2))),
        7: (None, "é", 2**100, np.float32(0.5), {"scalar": train.ones([])}),
    }
    train.save(value, path, protocol)
    train.save(value, path.with_suffix(".own"))
    assert path.read_bytes()[:2] == bytes([0x80, protocol])
    assert b"numpy._core" not in path.read_bytes()  # NumPy 1 has no such module.
    assert repr(train.load(path)) == repr(train.load(path.with_suffix(".own")))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_numpys_own_pickles_load(path, protocol):
    arrays = [np.arange(6.0).reshape(2, 3).T, np.arange(3, dtype=">i4"), np.zeros(0), np.array(1j)]
    data = pickle.dumps(OrderedDict(arrays=arrays, best=np.float32(2), seen={1}), protocol)
    files = [data]
    if protocol < 4:  # These spell a module's name without its length, so it can be replaced.
        files.append(data.replace(b"numpy._core", b"numpy.core"))
    for data in files:
        path.write_bytes(data)
        loaded = train.load(path, return_numpy=True)
        assert (loaded["best"], loaded["seen"]) == (2, {1})
        for found, array in zip(loaded["arrays"], arrays, strict=True):
            np.testing.assert_array_equal(found, array)
            assert found.dtype == array.dtype.newbyteorder("=")
            assert found.flags.writeable


def test_an_array_in_slices_is_joined(path):
    table = {"w": {"OriginShape": (2, 3), "slices": ["w@@.0", "w@@.1"]}}
    state = {NAMES: {"w": "w"}, "w@@.0": np.arange(4), "w@@.1": np.arange(4, 6)}
    path.write_bytes(pickle.dumps(state | {"UnpackBigParamInfor@@": table}, 2))
    assert {key: each.tolist() for key, each in train.load(path).items()} == {
        "w": [[0, 1, 2], [3, 4, 5]]
    }
    path.write_bytes(pickle.dumps(state, 2))
    with pytest.raises(oarlock.Error, match="damaged"):
        train.load(path)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_that_names_anything_else_is_refused_and_not_run(path, tmp_path, protocol):
    trace = str(tmp_path / "ran")
    for value, named in [
        (Call(os.mkdir, trace), "posix.mkdir"),
        (Call(eval, f"__import__('os').mkdir({trace!r})"), "eval"),
        (Call(np.save, trace, 0), "numpy.save"),
        (np.array([Call(os.mkdir, trace)]), "dtype 'O8'"),
        (np.ndarray, "a class or a function"),
    ]:
        path.write_bytes(pickle.dumps({"w": np.ones(2), "x": value}, protocol))
        with pytest.raises(oarlock.Error, match=f"{named}.*could run code"):
            train.load(path)
    assert list(tmp_path.iterdir()) == [path]


def test_paddles_other_formats_are_named_and_not_called_damaged(path):
    # This is what Paddle 3.3.1 writes for the tensor [1.0] with use_binary_format=True.
    path.write_bytes(bytes(16) + b"\4\0\0\0\x08\5\x10\1\0\0\x80?")
    with pytest.raises(oarlock.Error, match="without use_binary_format"):
        train.load(path)
    path.write_bytes(b'{"base_code":{"magic":"pir"}}')
    with pytest.raises(oarlock.Error, match="a program of Paddle's"):
        train.load(path)
    path.write_bytes(bytes(64))
    with pytest.raises(oarlock.Error, match="damaged"):
        train.load(path)


@pytest.mark.filterwarnings("ignore:Paddle cannot resume")
@pytest.mark.parametrize("key", ["steps", "0.moment1"])
def test_an_optimizers_state_that_was_changed_still_comes_back(path, key):
    state = optimizer.Adam(parameters=nn.Linear(2, 1).parameters()).state_dict()
    state[key] = None
    train.save(state, path)
    assert repr(train.load(path)) == repr(state)
    del state[key]
    train.save(state, path)
    assert repr(train.load(path)) == repr(state)


def test_a_file_that_is_cut_anywhere_is_called_damaged(path):
    data = pickle.dumps({"w": np.ones(2), NAMES: {"w": "w"}}, 4)
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(oarlock.Error, match="damaged"):
            train.load(path)


def test_no_damaged_byte_changes_what_oarlock_has_saved(path):
    train.save({"w": train.arange(3)}, path)
    data = path.read_bytes()
    random = np.random.default_rng(0)
    refused = 0
    for position in range(len(data)):
        changed = bytearray(data)
        changed[position] ^= random.integers(1, 256)
        path.write_bytes(changed)
        try:
            assert repr(train.load(path, return_numpy=True)) == "{'w': array([0, 1, 2])}"
        except oarlock.Error:
            refused += 1
    assert refused > len(data) / 2


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    train.save([1], path)
    with pytest.raises(TypeError, match="state_dict"):
        train.save([nn.ReLU()], path)
    with pytest.raises(ValueError, match="protocol"):
        train.save([2], path, protocol=1)

    def fail(_):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="full"):
        train.save([2], path)
    assert train.load(path) == [1]
    assert list(path.parent.iterdir()) == [path]


def test_a_header_whose_length_begins_as_a_pickle_does_is_no_pickle(path):
    arrays = {"w": np.ones(1)}
    files = (safetensors.numpy.save(arrays, {"a": "b" * length}) for length in range(500, 640))
    path.write_bytes(next(data for data in files if data.startswith(b"\x80\2")))
    assert train.load(path)["w"].tolist() == [1]


def test_training_goes_on_from_the_safetensors_files_that_had_paddles_names():
    samples = ROOT / "tests" / "data" / "paddle-names"
    model = nn.Linear(2, 1)
    trainer = optimizer.Adam(parameters=model.parameters())
    model.set_state_dict(train.load(samples / "old.pdparams"))
    trainer.set_state_dict(train.load(samples / "old.pdopt"))
    step(model, trainer)
    for name, expected in train.load(samples / "old-next-step.pdparams").items():
        np.testing.assert_allclose(model.state_dict()[name], expected, rtol=1e-5)


def test_a_checkpoint_stays_a_safetensors_file_under_any_name(path):
    train.Checkpoint(path, model=nn.Linear(2, 1)).save()
    assert "parts/model/bias" in safetensors.numpy.load_file(path)


def test_an_optimizers_state_that_does_not_fit_is_refused(path):
    model = nn.Linear(2, 1)
    trainer = optimizer.Adam(parameters=model.parameters())
    step(model, trainer)
    train.save(trainer.state_dict(), path)
    as_in_paddle = pickle.loads(path.read_bytes())
    del as_in_paddle[NAMES]
    for other, message in [
        (optimizer.Momentum(parameters=model.parameters()), "kind of optimizer"),
        (optimizer.SGD(parameters=model.parameters()), "kind of optimizer"),
        (optimizer.Adam(parameters=[model.bias]), "these parameters"),
        (optimizer.Adam(parameters=nn.Linear(2, 2).parameters()), "these parameters"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.set_state_dict(as_in_paddle)
    as_in_paddle.popitem()
    with pytest.raises(ValueError, match=r"lacks .*beta2_pow_acc"):
        trainer.set_state_dict(as_in_paddle)
    with pytest.warns(UserWarning, match="Paddle cannot resume"):
        train.save(dict(trainer.state_dict()), path)


def test_a_tied_parameter_may_be_listed_twice_with_one_value():
    layer = nn.Linear(1, 1, bias_attr=False)
    model = nn.Sequential(layer, layer)
    model.set_dict({"0.weight": np.ones((1, 1)), "1.weight": np.ones((1, 1))})
    assert layer.weight.item() == 1
    with pytest.raises(ValueError, match=r"has 1\.weight"):
        model.set_dict({"0.weight": np.ones((1, 1)), "1.weight": np.zeros((1, 1))})
