"""`arb exec` puts this folder first on PYTHONPATH, so it must hold only `sitecustomize`."""
