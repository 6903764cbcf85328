"""What the kernel may do to this process's running time: throttle it, or move its pages."""

import math
from pathlib import Path

from gguf_profile.system.cgroups import cgroup_folders
from gguf_profile.system.topology import read_text, system_path


def cpu_quota() -> float | None:
    """CPUs' worth of time under the tightest quota: infinite where there is none, and None where it cannot be read."""
    return min((quota for folder in cgroup_folders("cpu") if (quota := _quota(folder)) is not None), default=None)


def _quota(folder: Path) -> float | None:
    if both := read_text(folder / "cpu.max"):
        quota, period = both.split()
    else:
        quota, period = (read_text(folder / f"cpu.cfs_{name}_us") or "" for name in ("quota", "period"))
    if quota and period:
        return math.inf if quota in ("max", "-1") else int(quota) / int(period)
    # Version 2 has no cpu.max at its root, or where the controller is off.
    return math.inf if (folder / "cgroup.controllers").exists() else None


def numa_balancing() -> bool | None:
    """Whether kernel.numa_balancing is on, in any of its modes. None where the kernel does not say."""
    mode = read_text(system_path("proc/sys/kernel/numa_balancing"))
    return mode != "0" if mode else None
