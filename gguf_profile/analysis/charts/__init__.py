"""The figures behind the plots, read from the operations a block at a time."""
