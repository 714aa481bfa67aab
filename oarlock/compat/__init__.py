"""This package holds the adapters that let programs written for PyTorch or Paddle use oarlock."""

import os

# This folder holds a package named `paddle`, which hides the real one when it comes first.
SHADOW_FOLDER = os.path.join(os.path.dirname(__file__), "shadow")
