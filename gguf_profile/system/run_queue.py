"""How long a thread has waited for a CPU."""

from pathlib import Path


def cpu_wait_ns() -> float:
    """Of the calling thread, so far. NaN on a kernel that keeps no such account."""
    try:
        _, waited_ns, turns = map(int, Path("/proc/thread-self/schedstat").read_bytes().split())
    except OSError:
        return float("nan")
    # A thread that is running has had a turn, so none means that they are not counted.
    return waited_ns if turns else float("nan")
