"""Collectives on GPUs, through CuPy and NCCL. Only `cuda` can be imported without CuPy."""
