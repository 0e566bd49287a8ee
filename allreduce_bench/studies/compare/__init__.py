"""Finding what changed between two sets of results."""
