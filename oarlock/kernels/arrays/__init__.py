"""Arrays in host memory: their buffers, their dtypes, and arithmetic on them."""
