"""`arb exec` puts this folder first on PYTHONPATH, so it must hold nothing but its one module."""
