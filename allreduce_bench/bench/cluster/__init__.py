"""This machine, its launchers, the control channel and the emulated fabric."""
