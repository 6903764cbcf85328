"""What sysfs says of GPUs: which there are, their NUMA nodes and their PCIe links."""

import os
from pathlib import Path
from typing import NamedTuple

from gguf_profile.text import parse_spans

_AMD, _NVIDIA = 0x1002, 0x10DE
_DISPLAY, _ACCELERATOR, _VGA = 0x03, 0x12, 0x0300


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


def _pci_path(bus_id: str) -> Path:
    """Partitions have no entry in sysfs, so theirs is their card's."""
    own = system_path("sys/bus/pci/devices") / bus_id
    return own if own.exists() else own.with_name(card_of(bus_id))


def pci_number(bus_id: str | None, name: str) -> int | None:
    text = read_text(_pci_path(bus_id) / name) if bus_id else None
    return int(text, 0) if text else None


def numa_node(bus_id: str) -> int | None:
    node = pci_number(bus_id, "numa_node")
    return None if node == -1 else node


def usable_cpus(node: int | None) -> set[int]:
    """Those CPUs of a NUMA node that this thread may use; all that it may use, where that leaves none."""
    allowed = os.sched_getaffinity(0)
    spans = read_text(system_path(f"sys/devices/system/node/node{node}/cpulist")) if node is not None else None
    return parse_spans(spans or "") & allowed or allowed


def slowest_link(bus_id: str | None, state: str = "current", card_only: bool = False) -> Link | None:
    """The slowest hop from a GPU to the CPU, as it is now or at its `max`.

    A GPU's own entry may show only the bridge inside the card. The card's hops are those of the GPU's vendor.
    """
    links = []
    device = _pci_path(bus_id).resolve() if bus_id else None
    for hop in [device, *device.parents] if device else []:
        if card_only and read_text(hop / "vendor") != read_text(_pci_path(bus_id or "") / "vendor"):
            break
        speed, width = (read_text(hop / f"{state}_link_{name}") for name in ("speed", "width"))
        if speed and width and speed[0].isdigit() and 0 < int(width) <= 32:
            links.append(Link(float(speed.split()[0]), int(width)))
    return min(links, key=lambda link: link.gb_per_s, default=None)


def compute_devices() -> dict[str, str]:
    """For each GPU back end, a device of its vendor that this machine has, whether or not a runtime works."""
    found = {}
    for backend, vendor, file in (
        ("hip", "AMD", "dev/kfd"),
        ("cuda", "NVIDIA", "dev/nvidia0"),
        ("cuda", "NVIDIA", "usr/lib/wsl/lib/libcuda.so.1"),
    ):
        if system_path(file).exists():
            found[backend] = f"an {vendor} GPU (/{file})"
    for path in sorted(system_path("sys/bus/pci/devices").glob("*"), reverse=True):
        subclass = (pci_number(path.name, "class") or 0) >> 8
        if subclass >> 8 not in (_DISPLAY, _ACCELERATOR):
            continue
        vendor_id = pci_number(path.name, "vendor")
        if vendor_id == _NVIDIA:
            found["cuda"] = f"an NVIDIA GPU at {path.name}"
        # A VGA chip that amdgpu does not drive, such as a server's console, computes nothing.
        elif vendor_id == _AMD and (subclass != _VGA or (path / "driver").resolve().name == "amdgpu"):
            found["hip"] = f"an AMD GPU at {path.name}"
    return found


def numa_nodes_of(cpus: set[int]) -> list[int]:
    lists = system_path("sys/devices/system/node").glob("node[0-9]*/cpulist")
    return sorted(int(path.parent.name[4:]) for path in lists if parse_spans(read_text(path) or "") & cpus)
