"""A store as a file for other tools."""
