"""Which vendors' GPUs this machine has, whether or not a runtime works."""

from collections.abc import Iterator
from typing import NamedTuple

from gguf_profile.system.amdgpu import is_apu
from gguf_profile.system.topology import pci_number, system_path

_AMD, _NVIDIA = 0x1002, 0x10DE
_DISPLAY, _ACCELERATOR, _VGA = 0x03, 0x12, 0x0300
# A sandbox may have no PCI tree, and of NVIDIA's files only nvidiactl.
_DRIVER_FILES = (
    ("hip", "AMD", "dev/kfd"),
    ("cuda", "NVIDIA", "dev/nvidiactl"),
    ("cuda", "NVIDIA", "dev/nvidia0"),
    ("cuda", "NVIDIA", "usr/lib/wsl/lib/libcuda.so.1"),
)


class Sighting(NamedTuple):
    backend: str
    description: str
    discrete: bool
    """Whether it is known to be, or is NVIDIA's."""


def gpus_present() -> list[Sighting]:
    """One for each back end that has a GPU to drive, a discrete one first."""
    found: dict[str, Sighting] = {}
    for sighting in sorted([*_on_pci(), *_by_driver()], key=lambda one: not one.discrete):
        found.setdefault(sighting.backend, sighting)
    if not found and system_path("dev/dxg").exists():
        # WSL2 shows every vendor's GPU as this one file.
        return [Sighting(backend, "a GPU under WSL2 (/dev/dxg)", False) for backend in ("cuda", "hip")]
    return list(found.values())


def _on_pci() -> Iterator[Sighting]:
    for path in sorted(system_path("sys/bus/pci/devices").glob("*")):
        subclass = (pci_number(path.name, "class") or 0) >> 8
        if subclass >> 8 not in (_DISPLAY, _ACCELERATOR):
            continue
        vendor = pci_number(path.name, "vendor")
        if vendor == _NVIDIA:
            yield Sighting("cuda", f"an NVIDIA GPU at {path.name}", True)
        # A VGA chip that amdgpu does not drive, such as a server's console, computes nothing.
        elif vendor == _AMD and (subclass != _VGA or (path / "driver").resolve().name == "amdgpu"):
            apu = is_apu(path.name)
            yield Sighting("hip", f"an {'integrated ' if apu else ''}AMD GPU at {path.name}", not apu)


def _by_driver() -> Iterator[Sighting]:
    for backend, vendor, file in _DRIVER_FILES:
        if system_path(file).exists():
            yield Sighting(backend, f"an {vendor} GPU (/{file})", backend == "cuda")
