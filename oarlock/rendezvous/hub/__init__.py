"""The hub, which is the server where the agents of a job on several hosts meet."""
