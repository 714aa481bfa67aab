"""Runs the generated cases of paddle_cases.py: beside real Paddle, and as programs."""

import importlib.util
import pickle
import subprocess
import sys

import numpy as np
import paddle_cases
import pytest
from op_cases import assert_close, run

from oarlock import train
from oarlock.train import static


@pytest.mark.peers
@pytest.mark.timeout(300)
@pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="run make test-all")
def test_values_dtypes_shapes_and_gradients_are_paddles(tmp_path):
    def results(*prefix):
        path = tmp_path / "results"
        subprocess.run([sys.executable, *prefix, paddle_cases.__file__, path], check=True)
        return pickle.loads(path.read_bytes())

    theirs = results()
    ours = results("-m", "oarlock.compat")
    assert ours.keys() == theirs.keys()
    for title, expected in theirs.items():
        assert len(ours[title]) == len(expected), title
        for got, due in zip(ours[title], expected, strict=True):
            if due.dtype.kind == "f":
                np.testing.assert_allclose(got, due, 1e-4, 1e-5, err_msg=title, strict=True)
            else:
                np.testing.assert_array_equal(got, due, title, strict=True)


@pytest.mark.heavy
def test_programs_give_the_eager_results():
    for title, function, arrays in paddle_cases.cases(train):
        expected = paddle_cases.as_list(function(*map(train.to_tensor, arrays)))
        feed = {f"x{index}": array for index, array in enumerate(arrays)}
        program = static.Program()
        with static.program_guard(program):
            inputs = [static.data(name, each.shape, each.dtype) for name, each in feed.items()]
            outputs = paddle_cases.as_list(function(*inputs))
        results = run(program, feed, outputs)
        assert_close(results, [each.numpy() for each in expected], 1e-6)
        for declared, result in zip(outputs, results, strict=True):
            assert declared.dtype == result.dtype, title
            for length, found in zip(declared.shape, result.shape, strict=True):
                assert length in (found, -1), title
