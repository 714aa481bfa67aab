"""The backends, each of which does a group's collectives over one kind of connection."""
