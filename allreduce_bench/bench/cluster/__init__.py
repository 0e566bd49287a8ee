"""This package covers the machine, its job launchers, the control channel and the fabric."""
