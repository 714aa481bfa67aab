"""Collectives through shared memory, for CPU ranks on one host."""
