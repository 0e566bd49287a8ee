"""Turn a request into a proved plan, and a plan into one rank's program."""
