"""What the amdgpu driver says of a GPU, where HIP is silent or wrong."""

from gguf_profile.system.topology import pci_number, pci_path, read_text

_MI300A = 0x74A0
# The runtime's total leaves out a little that the driver keeps for itself.
_RESERVED_SHARE = 0.1


def is_apu(bus_id: str) -> bool:
    """HIP says so only from 6.2 on. Every APU but the MI300A has a sensor for its northbridge, and no card does."""
    labels = pci_path(bus_id).glob("hwmon/*/in1_label")
    return any(read_text(label) == "vddnb" for label in labels) or pci_number(bus_id, "device") == _MI300A


def _allocates_from_vram(bus_id: str, total_bytes: int) -> bool:
    """Whether a device of this size is all of the driver's VRAM: a partition is less, and an APU's RAM may be more."""
    vram = pci_number(bus_id, "mem_info_vram_total") or 0
    return vram * (1 - _RESERVED_SHARE) <= total_bytes <= vram


def is_carved_out(bus_id: str, total_bytes: int) -> bool:
    """Whether an APU allocates from RAM that the firmware set aside. The MI300A has no such part."""
    return _allocates_from_vram(bus_id, total_bytes) and pci_number(bus_id, "device") != _MI300A


def free_vram(bus_id: str, total_bytes: int) -> int | None:
    """This counts what Vulkan and OpenGL hold, which hipMemGetInfo does not."""
    used = pci_number(bus_id, "mem_info_vram_used")
    return max(0, total_bytes - used) if used is not None and _allocates_from_vram(bus_id, total_bytes) else None
