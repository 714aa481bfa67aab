"""One table of ops, and the three things made from it: eager tensors, programs and sharding."""
