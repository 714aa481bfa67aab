"""The `tcp` backend. algorithms.py writes a schedule for each call, and C or Python runs it."""
