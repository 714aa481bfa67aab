"""Import once in a template process, and fork the ranks from it."""
