"""Runs a Paddle script that trains from a dataset, on parameter servers and beside real Paddle."""

import importlib.util
import json
import os
import re
import sys

import numpy as np
import pytest
from fleet_scripts import RANKS

from oarlock.graph.ops.metrics import area_under_curve

SCRIPT = RANKS / "click_script.py"
COMPAT = "-m", "oarlock.compat"

pytestmark = pytest.mark.heavy


def write_data(sandbox, *lengths):
    """Write a file of each length, and return the labels. The first id decides most of them."""
    random = np.random.default_rng(0)
    (sandbox.folder / "data").mkdir()
    labels = []
    for number, length in enumerate(lengths):
        ids = random.integers(10, size=(length, 2))
        clicks = (ids[:, 0] % 2) ^ (random.random(length) < 0.05)
        table = np.column_stack([clicks, random.normal(size=length), ids])
        np.savetxt(sandbox.folder / "data" / str(number), table, "%d %.4f %d %d")
        labels += clicks.tolist()
    return labels


def launch(sandbox, *arguments):
    flags = "--server_num=2", "--worker_num=2", "--preload=oarlock.fleet"
    return sandbox.launch(*flags, *COMPAT, SCRIPT, *arguments)


def result(lines):
    (line,) = [line for line in lines if line.startswith("result ")]
    return json.loads(line.removeprefix("result "))


@pytest.mark.parametrize(
    ("mode", "dataset", "lengths"),
    [
        ("sync", "QueueDataset", [1500, 70]),
        ("geo", "QueueDataset", [1500]),
        ("sync", "InMemoryDataset", [1501]),
        ("async", "QueueDataset", [1500, 70]),
    ],
)
@pytest.mark.slow_after(3)
def test_trainers_with_unequal_data_learn_count_every_sample_and_save(
    sandbox, mode, dataset, lengths
):
    labels = write_data(sandbox, *lengths)
    job = launch(sandbox, mode, dataset).finish(0)
    assert result(job.lines(0)) == result(job.lines(1))
    (positives,), (negatives,) = np.array(result(job.lines(0)))
    assert (positives.sum(), negatives.sum()) == (labels.count(1), labels.count(0))
    # In async and geo mode, the trainer with few samples may see them before anything is learnt.
    assert area_under_curve(np, positives, negatives) > 0.8
    if dataset == "InMemoryDataset":
        assert {job.lines(0)[0], job.lines(1)[0]} == {"holds 750 of 1501", "holds 751 of 1501"}


def test_a_bad_line_fails_the_job_and_is_named_in_the_report(sandbox):
    write_data(sandbox, 100, 40)
    with open(sandbox.folder / "data" / "1", "a") as file:
        file.write("1 oops 2 3\n")
    report = launch(sandbox, "sync", "QueueDataset").finish(1).report
    assert "rank 1" in report
    assert "data/1, line 41: ValueError: could not convert string to float: 'oops'" in report


@pytest.mark.peers
@pytest.mark.timeout(240)
@pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="run make test-all")
def test_one_process_prints_and_counts_what_paddle_does(sandbox):
    write_data(sandbox, 100, 150)
    env = {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    printed = []
    tables = []
    for words in [], COMPAT:
        command = [sys.executable, *words, SCRIPT, "alone", "QueueDataset"]
        out = sandbox.popen(command, env=env).finish(0).out
        pattern = r"batch: \[(\d+)\], loss\[1\]:\[(.*)\], auc\[1\]:\[(.*)\], recent\[1\]:\[(.*)\]"
        printed.append(np.array(re.findall(pattern, out), float))
        tables.append(result(out.splitlines()))
    assert printed[0].shape == (8, 4)
    np.testing.assert_allclose(printed[1], printed[0], atol=2e-3)
    for theirs, ours in zip(*tables, strict=True):
        assert np.shape(ours) == np.shape(theirs)
        # Rounding may move a sample or two into the next bucket.
        assert np.abs(np.subtract(ours, theirs)).sum() <= 8
