"""The work behind each command, as typed functions that neither read flags nor print tables."""
