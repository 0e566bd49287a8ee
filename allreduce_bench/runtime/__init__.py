"""What runs a plan on one node: buffers, the two executors, shared memory and the C core."""
