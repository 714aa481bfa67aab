"""Whatever ranks say to each other over sockets."""
