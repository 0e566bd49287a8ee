"""Each backend starts one communication library for `arb run`, and has a file of its own here."""
