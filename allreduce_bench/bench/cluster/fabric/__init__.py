"""This package builds the fabric, an emulated network that does not need root privileges.

The fabric consists of Linux network namespaces, joined by veth pairs with rate limits.
"""
