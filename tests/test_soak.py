"""This test runs a short version of each soak. `make soak` runs the full ones."""

import subprocess
import sys

import pytest
from harness import ROOT


@pytest.mark.heavy
@pytest.mark.timeout(900)
@pytest.mark.parametrize("soak", ["soak.py --network-faults=2", "soak_recovery.py"])
def test_a_short_soak(soak):
    name, *flags = soak.split()
    command = [sys.executable, ROOT / "tests" / name, "--faults=40", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "40 faults, 0 violations" in done.stdout
