"""The agent, which is the process that runs one job on one host."""
