"""What `devices` prints."""

from gguf_profile.devices.inventory import Inventory
from gguf_profile.report.layout import UNKNOWN, sections, shown, table
from gguf_profile.units import format_size


def devices_text(inventory: Inventory) -> str:
    if inventory.in_ram:
        return f"Back end host: no GPU. RAM stands in for the devices, on CPUs {inventory.devices[0].cpus}."
    rows = [
        [
            entry.device,
            entry.name + (" (integrated)" if entry.integrated else ""),
            shown(entry.total_bytes, format_size),
            entry.pci_bus_id or UNKNOWN,
            shown(entry.numa_node, str),
            entry.cpus,
            entry.link_max or UNKNOWN,
            entry.link_now or UNKNOWN,
        ]
        for entry in inventory.devices
    ]
    stand_in = "" if inventory.real_gpu else " It has no GPU driver behind it: these are not real GPUs."
    return sections(
        [f"Back end {inventory.backend} {inventory.runtime_version}.{stand_in}"],
        table("<<><><<<", [["GPU", "Name", "Memory", "PCI", "NUMA", "CPUs", "Best link", "Link now"], *rows]),
    )
