"""Shows a job's output in a notebook's cells.

In each rank, `rank.py` sends displays and prompts to the agent, which puts them among the rank's
lines. In the kernel, `output.py` reads all that from the launcher's stdout. It passes through
`floods.py`, which cuts what is too much, and `merging.py`, which finds what ranks have in common.
`cell.py` shows the rest.
"""
