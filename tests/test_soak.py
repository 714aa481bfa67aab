import subprocess
import sys

import pytest
from harness import ROOT


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_a_short_soak():
    done = subprocess.run(
        [sys.executable, ROOT / "tests" / "soak.py", "--faults=40"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "40 faults, 0 violations" in done.stdout
