"""Finding which of the library's own algorithms beat its default."""
