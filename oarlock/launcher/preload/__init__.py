"""Preloading: a template process imports slow modules once, and the ranks are forked from it.

`template` is the agent's handle on that process, and `server` is the code that runs in it. `audit`
watches the imports for anything that would make a forked rank differ from a fresh one.
"""
