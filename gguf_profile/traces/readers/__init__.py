"""One file for each format of trace."""
