"""Do nothing, so that the job's time is only that of starting and stopping it."""
