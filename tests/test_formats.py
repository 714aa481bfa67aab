"""These tests check that the files that any release has saved can still be loaded.

Each version of the format has sample files in data/format-N, and those must never change. To make
the samples of a new version, launch ranks/stored.py with the argument `write` twice: once alone,
and once with two parameter servers. Format 2 differs only in where a file keeps its tree, so it has
just the sample of plain values.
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
each_format_of_training = pytest.mark.parametrize(
    "samples", [each for each in SAMPLES if (each / "tables").exists()], ids=lambda path: path.name
)


def test_the_current_format_has_samples():
    assert f"format-{files.VERSION}" in [each.name for each in SAMPLES]


@each_format
def test_plain_values_load_with_their_types(samples):
    model = {"w": np.eye(2, 3)[:, ::-1], 7: (1, None)}
    loaded = train.load(samples / "plain.safetensors", return_numpy=True)
    # Comparing the `repr` also compares types, and works for the arrays inside.
    assert repr(loaded) == repr({"model": model, "w": [np.array(True), "é\n", 2**100]})


@each_format_of_training
def test_training_goes_on_from_a_checkpoint_and_from_a_program(sandbox, samples):
    assert sandbox.oarlock("launch", STORED, "check", samples).lines(0) == ["eager", "program"]


@each_format_of_training
def test_training_goes_on_from_tables_with_another_number_of_servers(sandbox, samples):
    shutil.copytree(samples, sandbox.folder / "copy")
    job = sandbox.oarlock("launch", "--server-num", 3, STORED, "check", "copy")
    assert job.lines(0) == ["tables"]


def test_the_names_of_parameters_do_not_depend_on_the_ops_between_them():
    """Saved programs find their parameters by name, so the numbering is part of the format."""

    def number_of(layer):
        return int(layer.full_name().rpartition("_")[2])

    with static.program_guard(static.Program(), static.Program()):
        first = nn.Embedding(3, 2)
        ids = static.data("ids", [-1], "int64")
        first(ids)
        first(ids)
        second = nn.Embedding(3, 2)
    assert number_of(second) == number_of(first) + 1
