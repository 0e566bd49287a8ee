"""Allreduce from training code, over a process group or communicator that already exists."""
