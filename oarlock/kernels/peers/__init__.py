"""The job's other ranks: where they are, how to reach them, and whether they still run."""
