"""Collectives and messages: the Group that users call, and the backends that do its work."""
