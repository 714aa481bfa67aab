"""The event loop, sockets and process tree on which the rest of the launcher is built."""
