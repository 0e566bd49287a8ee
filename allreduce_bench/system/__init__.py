"""Facts about this machine: its cores, memory and GPUs, and the launcher's variables."""
