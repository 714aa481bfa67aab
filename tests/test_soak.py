"""This test runs a short version of the soak in soak.py. `make soak` runs the full one."""

import subprocess
import sys

import pytest
from harness import ROOT


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_a_short_soak():
    command = [sys.executable, ROOT / "tests" / "soak.py", "--faults=40"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "40 faults, 0 violations" in done.stdout
