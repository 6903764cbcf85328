"""The page cache and the filesystems beneath it."""
