"""One file for each command. It reads the flags, calls into studies/, and prints the result."""
