"""Prints the tables and pages that the commands show to people."""
