"""Sparse tables, which are embedding tables that store only the rows in use.

table.py has the tables, index.py finds an id's row, and lookup.py puts tables into programs.
"""
