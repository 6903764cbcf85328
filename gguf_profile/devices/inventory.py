"""This machine's devices and where they sit."""

from dataclasses import dataclass

from gguf_profile.devices.backends import open_backend
from gguf_profile.system import topology
from gguf_profile.text import spans


@dataclass(frozen=True)
class ListedDevice:
    """Links are the slowest hop to the CPU. An idle link may have slowed itself down. None is unknown."""

    device: int
    name: str
    pci_bus_id: str | None
    total_bytes: int | None
    integrated: bool
    numa_node: int | None
    cpus: str
    link_now: str | None
    link_max: str | None


@dataclass(frozen=True)
class Inventory:
    backend: str
    runtime_version: str | None
    real_gpu: bool
    in_ram: bool
    devices: list[ListedDevice]


def list_devices(backend: str = "auto") -> Inventory:
    """Starts the GPU runtime in this process, which must not fork afterwards."""
    opened = open_backend(backend)
    entries = [
        ListedDevice(
            info.ordinal,
            info.name,
            info.pci_bus_id,
            info.total_bytes,
            info.integrated,
            info.numa_node,
            spans(topology.usable_cpus(info.numa_node)),
            *(str(link) if link else None for link in (topology.slowest_link(info.pci_bus_id), info.slot_link)),
        )
        for info in opened.devices()
    ]
    return Inventory(opened.name, opened.version(), opened.drives_gpu(), opened.in_ram, entries)
