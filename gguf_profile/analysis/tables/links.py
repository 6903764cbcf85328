"""Each device's PCIe link, less any reading that the measured rates prove wrong."""

from typing import NamedTuple

import numpy as np

from gguf_profile.analysis.tables.ceilings import ceiling_column
from gguf_profile.analysis.tables.pass_table import PassTable
from gguf_profile.system.topology import Link


class DeviceLinks(NamedTuple):
    under_load: Link | None
    """The best sample, since a link that had fallen idle may have slowed itself down."""
    slot: Link | None
    card: Link | None


def device_links(cells: PassTable) -> list[DeviceLinks]:
    """A virtual machine's ports and a USB4 tunnel advertise 2.5 GT/s, whatever they carry."""
    measured = ceiling_column(cells, "gb_per_s", "link", "alone")
    moved = cells.done & (cells.copied_bytes > 0)
    np.fmax.at(measured, cells.device[moved], cells.copied_bytes[moved] / cells["load_ns"][moved])

    def believed(device: int, speed: float, width: float) -> Link | None:
        if np.isnan(speed + width):
            return None
        link = Link(speed, int(width))
        return None if link.gb_per_s < measured[device] else link

    probed = (ceiling_column(cells, name, "link", "alone") for name in ("link_gts", "link_width"))
    samples = np.r_[
        np.column_stack([cells.device, cells["link_gts"], cells["link_width"]]),
        np.column_stack([np.arange(cells.device_count), *probed]),
    ]
    samples = samples[~np.isnan(samples).any(axis=1)]
    best = {int(device): link for device, *link in samples[np.argsort(samples[:, 1] * samples[:, 2])].tolist()}
    slots, cards = (
        np.column_stack([cells.of_devices(f"{part}_link_gts"), cells.of_devices(f"{part}_link_width")]).tolist()
        for part in ("slot", "card")
    )
    return [
        DeviceLinks(*(believed(device, *link) for link in (best.get(device, (np.nan, np.nan)), slot, card)))
        for device, (slot, card) in enumerate(zip(slots, cards, strict=True))
    ]
