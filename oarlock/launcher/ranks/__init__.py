"""The ranks on this host: their processes, and what they report to the agent."""
