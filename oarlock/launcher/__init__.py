"""Starts a job's ranks, watches them, and ends them."""
