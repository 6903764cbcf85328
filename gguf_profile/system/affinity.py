"""Keeps a process on the CPUs next to its GPU. Memory follows, since a page is placed where it is first touched."""

import contextlib
import os
from pathlib import Path

from gguf_profile.system import topology


class Binding:
    def __init__(self, numa_node: int | None) -> None:
        self._allowed = os.sched_getaffinity(0)
        self.near = topology.usable_cpus(numa_node)

    def set(self, bound: bool) -> set[int]:
        """Returns the CPUs in effect: the near ones, or all that the process began with."""
        cpus = self.near if bound else self._allowed
        # Affinity belongs to threads, and the runtime has some of its own.
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cpus)
        return cpus
