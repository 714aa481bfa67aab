"""How an agent works with the agents of a job's other hosts, and how those are started."""
