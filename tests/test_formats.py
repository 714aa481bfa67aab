"""What any release has stored still opens. The samples under data/ may never change.

For a new format, run ranks/stored.py with `write`: once alone, and once with two servers.
"""

import shutil

import numpy as np
import pytest
from harness import ROOT

from oarlock import train
from oarlock.train import files, nn, static

SAMPLES = sorted((ROOT / "tests" / "data").glob("format-*"))
STORED = ROOT / "tests" / "ranks" / "stored.py"
each_format = pytest.mark.parametrize("samples", SAMPLES, ids=lambda path: path.name)


def test_the_current_format_has_samples():
    assert f"format-{files.VERSION}" in [each.name for each in SAMPLES]


@each_format
def test_plain_values(samples):
    model = {"w": np.eye(2, 3)[:, ::-1], 7: (1, None)}
    loaded = train.load(samples / "plain.safetensors", return_numpy=True)
    assert repr(loaded) == repr({"model": model, "w": [np.array(True), "é\n", 2**100]})


@each_format
def test_training_goes_on_from_a_checkpoint_and_from_a_program(sandbox, samples):
    assert sandbox.oarlock("launch", STORED, "check", samples).lines(0) == ["eager", "program"]


@each_format
def test_training_goes_on_from_tables_on_other_servers(sandbox, samples):
    shutil.copytree(samples, sandbox.folder / "copy")
    job = sandbox.oarlock("launch", "--server-num", 3, STORED, "check", "copy")
    assert job.lines(0) == ["tables"]


def test_the_names_of_parameters_do_not_depend_on_the_ops_between_them():
    with static.program_guard(static.Program(), static.Program()):
        first, ids = nn.Embedding(3, 2), static.data("ids", [-1], "int64")
        first(ids), first(ids)
        numbers = [int(x.full_name().rpartition("_")[2]) for x in (first, nn.Embedding(3, 2))]
    assert numbers[1] == numbers[0] + 1
