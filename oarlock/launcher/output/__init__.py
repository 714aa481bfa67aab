"""Carries the ranks' output to the console and the logs."""
