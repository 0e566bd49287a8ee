"""This package lists, forces and tunes the built-in algorithms of MPI, NCCL and Gloo."""
