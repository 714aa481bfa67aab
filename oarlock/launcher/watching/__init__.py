"""Compares the collective calls of the ranks of a framework, such as PyTorch or Paddle.

About once a second the leader takes a *look*: every agent asks each of its ranks whether it has
moved on. Now and then a look also reads the ranks' calls. `leader.py` drives that. The table in
`table.py` puts the ranks' arrivals at each call side by side, and mismatches, hangs, stragglers and
the timeline all follow from it.

The agent loads this package only when a rank has made a group.
"""
