"""A real program, as its command line describes it."""
