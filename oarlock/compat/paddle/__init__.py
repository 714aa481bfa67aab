"""This package implements what `import paddle` gives under `python -m oarlock.compat`.

Start with modules.py, which lists Paddle's module paths and says where each name comes from.
"""
