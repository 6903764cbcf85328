"""What sysfs says of GPUs: their NUMA nodes and their PCIe links."""

import os
from pathlib import Path
from typing import NamedTuple

from gguf_profile.text import parse_spans

# QEMU's switch ports, by vendor and device. They advertise 2.5 GT/s x1 and limit nothing.
_EMULATED_PORTS = (("0x104c", "0x8232"), ("0x104c", "0x8233"))


class Link(NamedTuple):
    gigatransfers_per_second: float
    width: int

    @property
    def gb_per_s(self) -> float:
        """In theory, after the line code: 8b/10b up to Gen2, then 128b/130b."""
        return (
            self.gigatransfers_per_second * self.width / 8 * (0.8 if self.gigatransfers_per_second <= 5 else 128 / 130)
        )

    def __str__(self) -> str:
        return f"{self.gigatransfers_per_second:g} GT/s x{self.width}"


def system_path(path: str) -> Path:
    """A path under /sys, /dev or /proc/sys. GGUF_PROFILE_SYSROOT moves them all, as a container may need."""
    return Path(os.environ.get("GGUF_PROFILE_SYSROOT", "/"), path)


def read_text(path: Path) -> str | None:
    try:
        return path.read_text().strip()
    except OSError:
        return None


def card_of(bus_id: str) -> str:
    """The address of the card whose link a device uses. A card's partitions are given PCI functions .1 to .7."""
    return f"{bus_id.rpartition('.')[0]}.0"


def pci_path(bus_id: str) -> Path:
    """Partitions have no entry in sysfs, so theirs is their card's."""
    own = system_path("sys/bus/pci/devices") / bus_id
    return own if own.exists() else own.with_name(card_of(bus_id))


def pci_number(bus_id: str | None, name: str) -> int | None:
    text = read_text(pci_path(bus_id) / name) if bus_id else None
    return int(text, 0) if text else None


def numa_node(bus_id: str) -> int | None:
    node = pci_number(bus_id, "numa_node")
    return None if node == -1 else node


def usable_cpus(node: int | None) -> set[int]:
    """Those CPUs of a NUMA node that this thread may use; all that it may use, where that leaves none."""
    allowed = os.sched_getaffinity(0)
    spans = read_text(system_path(f"sys/devices/system/node/node{node}/cpulist")) if node is not None else None
    return parse_spans(spans or "") & allowed or allowed


def slowest_link(
    bus_id: str | None, state: str = "current", card_only: bool = False, measured_gb_per_s: float = 0
) -> Link | None:
    """The slowest hop from a GPU to the CPU, as it is now or at its `max`.

    A GPU's own entry may show only the bridge inside the card. The card's hops are those of the GPU's vendor.
    A hop that claims less than was measured across it is left out: a USB4 tunnel's says 2.5 GT/s whatever it carries.
    """
    if not bus_id:
        return None
    links = []
    device = pci_path(bus_id).resolve()
    for hop in (device, *device.parents):
        vendor = read_text(hop / "vendor")
        if card_only and vendor != read_text(device / "vendor"):
            break
        if (vendor, read_text(hop / "device")) in _EMULATED_PORTS:
            continue
        speed, width = (read_text(hop / f"{state}_link_{name}") for name in ("speed", "width"))
        if speed and width and speed[0].isdigit() and 0 < int(width) <= 32:
            links.append(Link(float(speed.split()[0]), int(width)))
    credible = [link for link in links if link.gb_per_s >= measured_gb_per_s]
    return min(credible, key=lambda link: link.gb_per_s, default=None)


def numa_nodes_of(cpus: set[int]) -> list[int]:
    lists = system_path("sys/devices/system/node").glob("node[0-9]*/cpulist")
    return sorted(int(path.parent.name[4:]) for path in lists if parse_spans(read_text(path) or "") & cpus)
