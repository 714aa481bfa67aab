"""Checks DataParallel on CPU, in real jobs."""

import re

import pytest
from harness import ROOT

PRELOAD = "--preload=oarlock.train"


@pytest.mark.parametrize("ranks", [2, 1, 3])
@pytest.mark.heavy_after(1)
@pytest.mark.timeout(400)
@pytest.mark.slow_after(2)
def test_ranks_equal_one_process(sandbox, ranks):
    program = ROOT / "tests" / "ranks" / "data_parallel.py"
    job = sandbox.oarlock("launch", "-n", ranks, PRELOAD, program)
    assert job.out.count("the same as one process") == ranks


def test_buckets_leave_while_backward_still_runs(sandbox):
    """An op between two layers waits, during backward, for the last layer's averaged gradient."""
    source = """
        from oarlock import train
        from oarlock.graph.dispatch import apply
        from oarlock.graph.table import Op
        from oarlock.train import nn

        first = nn.Linear(2, 2)
        last = nn.Linear(2, 1)
        # The first layer's 24 bytes fill one bucket, so the last layer has another.
        model = train.DataParallel(nn.Sequential(first, last), last_comm_buffer_size=24 / 2**20)
        def gradient(xp, grad, out, x):
            model._reducer._tasks[0].wait()
            print(last.bias.grad.item())
            return grad
        spy = Op("spy", lambda xp, x: x, [gradient])
        output = last(apply(spy, first(train.ones([2]))))
        (output * rank).backward()
    """
    assert sandbox.run(source, PRELOAD).lines(0) == ["0.5"]


def test_unused_parameters_and_a_difference_between_the_ranks_models_are_named(sandbox):
    source = """
        import oarlock
        from oarlock import train
        layers = train.nn.LayerList([train.nn.Linear(2, 2), train.nn.Linear(2, 2)])
        train.DataParallel(layers, strict=True)
        try:
            layers[0](train.ones([2])).backward()
        except oarlock.Error as error:
            print(error)
        train.DataParallel(train.nn.Linear(2, 2 + rank))
    """
    job = sandbox.run(source, PRELOAD, code=1)
    assert "needs a gradient: 1.weight, 1.bias" in job.out
    assert "rank 0 has weight: float32[2, 2], where rank 1 has weight: float32[2, 3]" in job.report


@pytest.mark.heavy
@pytest.mark.timeout(400)  # The example prints nothing until it has finished.
def test_the_digits_example_learns_and_draws_its_curve(sandbox):
    out = sandbox.oarlock("launch", "-n", 2, ROOT / "examples" / "digits_layers.py").out
    assert float(re.search(r"accuracy: (.*)%", out)[1]) >= 95
    assert out.count("*") == 60
