"""The variable that stops HIP from pinning the pages that it copies from, and where it is safe to set."""

ALWAYS_STAGE = "GPU_PINNED_MIN_XFER_SIZE=1048576"
"""HIP then stages every pageable copy of less than that many MiB."""
_FIRST_SAFE_MAJOR = 7


def can_always_stage(backend: str | None, runtime_version: str | None) -> bool:
    """Earlier runtimes also size two pinned buffers a GPU by it, so they would ask for 1 TiB and find no GPU."""
    major = (runtime_version or "").partition(".")[0]
    return backend == "hip" and major.isdigit() and int(major) >= _FIRST_SAFE_MAJOR
