"""The bootstrap: code that runs inside every Python rank, and tells the agent how the rank ends.

The agent puts this folder on a rank's PYTHONPATH, so Python imports `sitecustomize` from it at
start-up. The other modules have a prefix so that they cannot hide a module of the user's.

A rank may be another interpreter, as old as Python 3.7, in which oarlock is not installed. So this
code uses only the standard library and no recent syntax. It also runs at the start of every rank,
so it avoids modules that are slow to import, such as `typing`, `signal` and `socket`.
"""
