"""The agent, which is the process that runs one job on one host.

Its files are of four kinds. Start with `agent.py` and `attempt.py`.

The run loop
    main, roles, agent, attempt, signals, channels, shutdown, survivors
What looks out for trouble during an attempt
    timeouts, long_waits, idleness, link_watch, watch, stack_collector
What serves the ranks, the commands or the caller
    mpi_service, torch_store, notebook, pool_service, status_service
The subscribers to the agent's events, which `roles.py` attaches
    reporting, recording (with record_entries), sampling, timeline, caller, detaching, forwarding
"""
