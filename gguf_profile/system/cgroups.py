"""The cgroups that limit this process, in either version."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from gguf_profile.system.topology import read_text, system_path


def cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroups and their ancestors. A container mounts its own as the root, so some may not exist."""
    for line in (read_text(Path("/proc/self/cgroup")) or "").splitlines():
        _, controllers, name = line.split(":", 2)
        # Version 2 names no controller, and has one tree for them all.
        if not controllers or controller in controllers.split(","):
            mount = system_path("sys/fs/cgroup") / (controller if controllers else "")
            group = PurePosixPath(name.lstrip("/"))
            yield from (mount / ancestor for ancestor in (group, *group.parents))
