"""Adapters that let other frameworks' programs run on oarlock."""
