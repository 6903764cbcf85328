"""Words that several findings share."""

LOAD_MODE_FLAGS = {
    "mmap": "`-lm mmap` (`--mmap` in older builds)",
    "none": "`-lm none` (`--no-mmap` in older builds)",
    "dio": "`-lm dio` (`-dio` in older builds)",
}
"""llama.cpp renamed these in 2026, and each build refuses the other spelling."""
