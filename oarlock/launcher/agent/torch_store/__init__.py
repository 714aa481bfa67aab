"""PyTorch's TCPStore, served by the agent so that it outlives the rank that would have hosted it.

The ranks use PyTorch's own client, and `bootstrap/_oarlock_torch.py` is their side. When a rank
first makes a TCPStore, `service.py` loads the rest. `hosting.py` decides when to listen,
`server.py` has the sockets, `wire.py` reads the requests, `stores.py` gives each client its table,
and `table.py` holds the keys.
"""
