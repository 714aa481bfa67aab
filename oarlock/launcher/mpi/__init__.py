"""Does for an MPI library what its own mpirun would: tells each rank who it is, and connects them.

`detection.py` finds out whether a command uses MPI, and which. `world.py` then serves this host's
ranks, by `pmi.py` for MPICH and Intel MPI, or by `pmix.py` for Open MPI. `fences.py` exchanges
their addresses with the other hosts. The ranks' own messages never pass through here.
"""
