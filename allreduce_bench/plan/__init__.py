"""From a request to a proved plan, and from that to one rank's program."""
