"""This package holds code that algorithms share, and the longer parts of some algorithms."""
