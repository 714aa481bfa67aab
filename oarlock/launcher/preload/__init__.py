"""Preloading: a template process imports slow modules once, and the ranks are forked from it.

`server.py` runs in that process, and `launcher/ranks/template.py` is the agent's handle on it.
`audit.py` watches the imports for anything that would make a forked rank differ from a fresh one,
and `ending.py` lets a rank exit quickly.
"""
