"""Where ranks meet: a key-value store, counters and barriers over ZeroMQ."""
