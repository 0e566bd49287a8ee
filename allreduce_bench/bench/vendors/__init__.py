"""The libraries' own algorithms: how each library lists them, is made to run one, and is tuned."""
