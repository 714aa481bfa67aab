"""Embedding tables that hold only the rows in use."""
