"""How much more RAM this process may take: the machine's, or less under a cgroup limit."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from gguf_profile.system.topology import read_text, system_path

# By the controllers named in /proc/self/cgroup: the mount, the limit, the usage, and the prefix of the
# statistics that count descendants.
_CGROUP_FILES = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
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
    for line in (read_text(Path("/proc/self/cgroup")) or "").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers not in _CGROUP_FILES:
            continue
        mount, limit_file, usage_file, prefix = _CGROUP_FILES[controllers]
        group = PurePosixPath(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = system_path(mount) / ancestor
            limit, usage = read_text(folder / limit_file), read_text(folder / usage_file)
            if limit and usage:
                statistics = dict(row.split() for row in (read_text(folder / "memory.stat") or "").splitlines())
                cache = sum(int(statistics.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
                yield _NO_LIMIT if limit == "max" else int(limit), int(usage) - cache
