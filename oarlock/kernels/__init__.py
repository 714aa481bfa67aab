"""Collectives: the Group interface and the backends behind it."""
