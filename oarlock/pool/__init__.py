"""Pools: jobs whose ranks wait for calls, and keep their variables from one call to the next.

The caller's side begins in api.py, and a rank's in server.py. A rank imports only its own side.
"""
