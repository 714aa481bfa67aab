"""The tables and pages that the commands print for people to read."""
