"""This package holds what a run needs to know about its machines, and to connect them.

It finds GPUs, network interfaces, MPI and job launchers. `control` connects the coordinator to its
workers, and `fabric` builds the emulated network.
"""
