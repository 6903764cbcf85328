"""What a worker notes of its surroundings, outside the timed loop, so that a report can say why."""

import contextlib
import os
import resource
from collections.abc import Iterator, Mapping
from typing import Any

import psutil

from gguf_profile.devices import DeviceInfo
from gguf_profile.model import Model
from gguf_profile.storage.filesystems import filesystem
from gguf_profile.system import topology
from gguf_profile.system.cpus import cpu_quota, numa_balancing
from gguf_profile.system.ram import available_ram, cgroup_limit


def disk_of(model: Model) -> str:
    device = model.files[0].path.stat().st_dev
    return f"{os.major(device)}:{os.minor(device)}"


def _read_ahead_path(disk: str) -> str:
    """A disk goes by its name, which outlasts a boot. A partition takes its disk's."""
    block = topology.system_path(f"sys/dev/block/{disk}").resolve()
    for folder in (block, block.parent):
        if (folder / "queue").is_dir():
            return f"sys/block/{folder.name}/queue/read_ahead_kb"
    return f"sys/class/bdi/{disk}/read_ahead_kb"


def setting_facts(model: Model) -> dict[str, Any]:
    """Device variables of the store that hold for a whole run."""
    statuses = [file.path.stat() for file in model.files]
    path = _read_ahead_path(disk_of(model))
    kibibytes = topology.read_text(topology.system_path(path))
    return {
        "cgroup_limit_bytes": cgroup_limit(),
        "cpu_quota": cpu_quota(),
        "numa_balancing": numa_balancing(),
        "filesystem": filesystem(model.path),
        "read_ahead_bytes": int(kibibytes) * 1024 if kibibytes else None,
        "read_ahead_path": f"/{path}" if kibibytes else None,
        "model_disk_bytes": sum(status.st_blocks for status in statuses) * 512,
    }


def link_facts(name: str, link: topology.Link | None) -> dict[str, float | None]:
    return dict(zip((f"{name}_gts", f"{name}_width"), link or (None, None), strict=True))


def storage_bytes() -> int | None:
    """None on a kernel that keeps no such account."""
    try:
        return psutil.Process().io_counters().read_bytes
    except (OSError, AttributeError, ValueError, RuntimeError, psutil.Error):
        return None


def _disk_traffic_bytes(disk: str) -> int | None:
    fields = (topology.read_text(topology.system_path(f"sys/dev/block/{disk}/stat")) or "").split()
    return (int(fields[2]) + int(fields[6])) * 512 if fields else None  # sectors read and written


def _counters(disk: str) -> dict[str, float | None]:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    # Every process has faulted by now, so none at all means that this kernel does not count them.
    counted = usage.ru_minflt > 0
    return {
        "major_faults": usage.ru_majflt if counted else None,
        "minor_faults": usage.ru_minflt if counted else None,
        "storage_bytes": storage_bytes(),
        "disk_traffic_bytes": _disk_traffic_bytes(disk),
        "user_cpu_ns": round(usage.ru_utime * 1e9),
        "system_cpu_ns": round(usage.ru_stime * 1e9),
    }


class Evidence:
    """Pass variables of the store, by device. A worker that feeds several books its counters to the first."""

    def __init__(self, devices: Mapping[int, DeviceInfo], disk: str = "") -> None:
        self._devices, self._disk = devices, disk
        self.facts: dict[int, dict[str, Any]] = {}

    def prepare(self, source: str | None) -> None:
        """Before the barrier, since reading /proc takes longer than the margin before the start allows."""
        room = available_ram().bytes
        self.facts = {number: {"available_ram_bytes": room, "source": source} for number in self._devices}
        self._before = _counters(self._disk)

    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        try:
            yield
        finally:
            # At once, before a link that has fallen idle slows itself down. Under `serial` the earlier devices
            # have been idle for some time, so theirs are unknown.
            last = max(self._devices)
            self.facts[last] |= link_facts("link", topology.slowest_link(self._devices[last].pci_bus_id))
            for name, after in _counters(self._disk).items():
                if after is not None and (before := self._before[name]) is not None:
                    self.facts[min(self._devices)][name] = after - before
