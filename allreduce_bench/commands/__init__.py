"""One file for each command. It reads the flags, calls a study, and has the result rendered."""
