"""Code that runs inside the ranks. This folder is put on their PYTHONPATH, so keep it bare."""
