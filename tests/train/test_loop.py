"""Checks the parts of a training loop together: against Paddle, and when a job is broken."""

import importlib.util
import json
import re
import sys

import numpy as np
import pytest
from harness import ROOT

from oarlock.train import metric, static

RANKS = ROOT / "tests" / "ranks"


def assert_same(ours, theirs, title):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), title
        ours, theirs = [ours[key] for key in theirs], list(theirs.values())
    if isinstance(theirs, list):
        assert len(ours) == len(theirs), title
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair, title)
    elif "optimizer" in title:  # The weights are float32, and their rounding adds up over steps.
        assert ours == pytest.approx(theirs, abs=1e-4, rel=1e-4), title
    else:
        assert ours == pytest.approx(theirs, abs=1e-9), title


@pytest.mark.peers
@pytest.mark.timeout(400)
@pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="run make test-all")
def test_generated_cases_give_paddles_results(sandbox):
    results = []
    for name, flags in ("ours", ["-m", "oarlock.compat"]), ("theirs", []):
        sandbox.popen([sys.executable, *flags, RANKS / "paddle_loop.py", name]).finish(0)
        results.append(json.loads((sandbox.folder / name).read_text()))
    ours, theirs = results
    assert list(ours) == list(theirs)
    for title in theirs:
        assert_same(ours[title], theirs[title], title)


@pytest.mark.heavy
@pytest.mark.timeout(200)
@pytest.mark.parametrize("kind", ["distributed", "shuffled"])
@pytest.mark.slow_after(1)
def test_a_broken_loop_ends_as_an_unbroken_one(sandbox, kind):
    def run(*faults):
        (sandbox.folder / "saved").unlink(missing_ok=True)
        flags = "-n", 2, "--max-restarts=5", "--preload=oarlock.train"
        job = sandbox.launch(*flags, RANKS / "whole_loop.py", kind, *faults).finish(0)
        assert "warning" not in job.err
        (digest,) = set(re.findall(r"digest (\w+)", job.out))
        return digest, job.lines(0)[-1], job.lines(1)[-1]

    unbroken = run()
    # Without a survivor the job restarts from its checkpoint, which has each rank's own metric.
    assert run("all:7") == unbroken
    # Step 4 begins an epoch, so the schedule's last step is undone too.
    assert run("1:4", "0:10")[0] == unbroken[0]


@pytest.mark.heavy
def test_a_sharded_program_clips_the_whole_gradients(sandbox):
    source = """
        import numpy as np
        from oarlock import train
        from oarlock.train import nn, static
        mesh = static.ProcessMesh([0, 1])
        (dim,) = mesh.dim_names
        feed = {"x": np.random.default_rng(0).normal(size=(5, 3)).astype("float32")}

        def losses(clip, is_sharded):
            programs = static.Program(), static.Program()
            with static.program_guard(*programs):
                x, up, down = static.data("x", [-1, 3]), nn.Linear(3, 5), nn.Linear(5, 2)
                loss = (down(up(x).tanh()) - 3).square().mean()
                static.shard_tensor(x, mesh, [dim, None])
                static.shard_tensor(up.weight, mesh, [None, dim])
                static.shard_tensor(down.weight, mesh, [dim, None])
                train.optimizer.SGD(0.1, grad_clip=clip).minimize(loss)
            main, startup = static.parallelize(*programs) if is_sharded else programs
            train.seed(0)
            with static.scope_guard(static.Scope()):
                static.Executor().run(startup)
                return [static.Executor().run(main, feed, [loss])[0] for _ in range(3)]

        unclipped = losses(None, is_sharded=False)
        for kind in nn.ClipGradByValue, nn.ClipGradByNorm, nn.ClipGradByGlobalNorm:
            serial, sharded = losses(kind(0.5), False), losses(kind(0.5), True)
            print(np.allclose(sharded, serial, rtol=1e-5), np.allclose(sharded, unclipped))
    """
    job = sandbox.run(source)
    assert job.lines(0) == job.lines(1) == ["True False"] * 3


def test_an_auc_is_the_share_of_pairs_in_the_right_order():
    random = np.random.default_rng(0)
    chances, labels = random.integers(17, size=200) / 16, random.integers(2, size=200)
    first, auc = metric.Auc(), metric.Auc()
    first.update(np.stack([1 - chances, chances], 1)[:50], labels[:50])
    auc.set_state_dict(first.state_dict())
    auc.update(np.stack([1 - chances, chances], 1)[50:], labels[50:])
    signs = np.sign(chances[labels == 1, None] - chances[labels == 0])
    assert auc.accumulate() == pytest.approx((signs.mean() + 1) / 2)
    auc.reset()
    assert auc.accumulate() == 0


def test_accuracy_counts_the_best_classes():
    accuracy = metric.Accuracy(topk=(1, 2))
    scores = np.array([[0.1, 0.7, 0.2]] * 4)
    assert accuracy.update(accuracy.compute(scores, np.array([1, 2, 2, 0]))) == [0.25, 0.75]
    accuracy.update(accuracy.compute(scores, np.eye(3)[[1, 1, 1, 1]]))
    assert accuracy.accumulate() == [0.625, 0.875]


def test_a_program_can_compute_a_batchs_accuracy():
    program = static.Program()
    with static.program_guard(program):
        share = metric.accuracy(static.data("x", [-1, 3]), static.data("y", [-1, 1], "int64"), k=2)
    feed = {"x": np.float32([[0.1, 0.7, 0.2]] * 4), "y": np.array([[1], [2], [2], [0]])}
    assert static.Executor().run(program, feed, [share]) == [0.75]


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: metric.Auc("PR"), "the only curve"),
        (lambda: metric.Auc().update(np.ones((2, 1)), [0, 1]), "a column for each class"),
        (lambda: metric.Auc().update([[0, np.nan]], [1]), "from 0 to 1, not nan"),
        (lambda: metric.Auc().update([[0, 1]], [1, 0]), "1 predictions, but 2 labels"),
        (lambda: metric.Auc().set_state_dict(metric.Auc("ROC", 9).state_dict()), "not that of"),
        (lambda: metric.Accuracy(topk=5), r"as in \(1, 5\)"),
        (lambda: metric.Accuracy().compute(np.ones((2, 3)), [1]), "a label for each row"),
    ],
)
def test_a_metric_explains_bad_input(call, text):
    with pytest.raises(ValueError, match=text):
        call()
