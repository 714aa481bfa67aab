"""This package handles arrays in host memory: their buffers, their dtypes and their reductions."""
