"""The store, which holds the keys, counters and barriers that a job's ranks share."""
