"""These tests run one script on Paddle and under compat, and compare the two."""

import importlib.util
import sys

import pytest
from harness import ROOT

COMPAT = "-m", "oarlock.compat"
RANKS = ROOT / "tests" / "ranks"

pytestmark = [
    pytest.mark.peers,
    pytest.mark.timeout(300),
    pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="run make test-all"),
]


def python(sandbox, *words):
    return sandbox.popen([sys.executable, *map(str, words)]).finish(0).out


def test_each_resumes_from_the_files_of_the_other(sandbox):
    script = RANKS / "paddle_files.py"
    python(sandbox, *COMPAT, script, "write", "ours")
    assert python(sandbox, script, "check", "ours", "write", "theirs") == "checked\n"
    assert python(sandbox, *COMPAT, script, "check", "theirs", "check", "ours") == "checked\n" * 2


@pytest.mark.parametrize("ranks", [2, pytest.param(1, marks=pytest.mark.slow)])
def test_dtypes_gradients_guards_and_shardings_are_paddles(sandbox, ranks):
    script = RANKS / "paddle_behaviour.py"
    theirs = sandbox.oarlock("launch", "-n", ranks, script)
    ours = sandbox.oarlock("launch", "-n", ranks, *COMPAT, script)
    for rank in range(ranks):
        expected = [line for line in theirs.lines(rank) if line.startswith("= ")]
        assert expected
        assert ours.lines(rank) == expected
