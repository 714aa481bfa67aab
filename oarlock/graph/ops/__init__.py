"""The records of the op table, each beside the function that users call."""
