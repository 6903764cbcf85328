"""How much more RAM this process may take: the machine's, or less under a cgroup limit."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from gguf_profile.system.cgroups import cgroup_folders
from gguf_profile.system.topology import read_text

# For versions 2 and 1: the limits, the usage, and the prefix of the statistics that count descendants.
# Above memory.high the kernel reclaims and throttles, so the page cache cannot grow past that either.
_CGROUP_FILES = (
    (("memory.max", "memory.high"), "memory.current", ""),
    (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
)
_NO_LIMIT = 1 << 62


class Room(NamedTuple):
    """Page cache counts as room, since the kernel gives it up."""

    bytes: int
    limited_by: str


def available_ram() -> Room:
    cgroups = [Room(max(0, limit - held), "its cgroup") for limit, held in _cgroups()]
    return min([Room(psutil.virtual_memory().available, "the host"), *cgroups])


def cgroup_limit() -> float | None:
    """The tightest limit: infinite where there is none, and None where the cgroups cannot be read."""
    return min((limit if limit < _NO_LIMIT else math.inf for limit, _ in _cgroups()), default=None)


def _cgroups() -> Iterator[tuple[int, int]]:
    """The limit of each cgroup from this process's up, and what it holds apart from page cache."""
    for folder in cgroup_folders("memory"):
        for limit_files, usage_file, prefix in _CGROUP_FILES:
            limits = [text for name in limit_files if (text := read_text(folder / name))]
            if limits and (usage := read_text(folder / usage_file)):
                statistics = dict(row.split() for row in (read_text(folder / "memory.stat") or "").splitlines())
                cache = sum(int(statistics.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
                yield min(_NO_LIMIT if limit == "max" else int(limit) for limit in limits), int(usage) - cache
