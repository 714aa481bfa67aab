"""Collectives and messages through shared memory, for CPU ranks on one host."""
