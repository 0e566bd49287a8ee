"""What each command does, as typed functions that neither read flags nor print tables."""
