"""A folder per command, with its flags in command.py; beside them, what commands share."""
