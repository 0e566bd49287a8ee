"""The code that runs a plan on one node: buffers, executors, transports and the C core."""
