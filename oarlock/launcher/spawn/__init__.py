"""Run a function on several ranks, from a script or a notebook."""
