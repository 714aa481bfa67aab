"""What the scripts in the tests of fleet begin with, and how their results are compared."""

import numpy as np
from harness import ROOT

RANKS = ROOT / "tests" / "ranks"  # This folder holds fleet_model.py.

IMPORTS = """
import numpy as np
from fleet_model import Model, batch, share
from oarlock import fleet, train
from oarlock.train import static
"""


def assert_alike(sandbox, first, *others):
    """Check that the predictions that scripts have stored under these names are the same."""
    expected = np.load(sandbox.folder / f"{first}.npy")
    assert expected.std() > 0.01
    for name in others:
        np.testing.assert_allclose(np.load(sandbox.folder / f"{name}.npy"), expected, atol=3e-5)
