"""A store for ranks that another launcher started, so that no agent hosts one.

One of the ranks starts a small process to host the store, so that the store outlives whichever rank
ends first. Each rank holds a lifeline to that process: a connection that carries nothing, and that
closes when the rank exits. The process tells the other ranks of each exit, and ends with the last.

join.py is the rank's side, and server.py is the small process.
"""
