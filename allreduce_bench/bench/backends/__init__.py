"""The libraries that move the bytes: one file each."""
