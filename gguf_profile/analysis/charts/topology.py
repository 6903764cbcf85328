"""How each node's devices are attached. Nodes that are alike share one layout."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gguf_profile.analysis.stats import finite_or_none, int_or_none
from gguf_profile.analysis.tables.pass_table import PassTable
from gguf_profile.system.topology import Link


class Attachment(NamedTuple):
    name: str
    pci_bus_id: str
    numa_node: int | None
    cpus: str
    slot: Link | None
    under_load: Link | None
    """The best that any pass saw."""


@dataclass(frozen=True)
class Layout:
    hosts: list[str]
    devices: list[Attachment]


def layouts(cells: PassTable) -> list[Layout]:
    """The commonest first, and then the rarest, since those are the nodes to look at."""
    seen = np.full((2, cells.device_count), np.nan)
    capacity = np.nan_to_num(cells["link_gts"] * cells["link_width"])
    for cell in np.argsort(capacity).tolist():
        seen[:, cells.device[cell]] = cells["link_gts"][cell], cells["link_width"][cell]
    names = ("name", "pci_bus_id", "numa_node", "cpus", "slot_link_gts", "slot_link_width")
    columns = zip(*(cells.of_devices(name).tolist() for name in names), *seen.tolist(), strict=True)
    attached = [
        Attachment(name, bus_id, int_or_none(numa), cpus, _link(*links[:2]), _link(*links[2:]))
        for name, bus_id, numa, cpus, *links in columns
    ]
    hosts = defaultdict(list)
    for host, devices in zip(cells.hosts, cells.devices_of_node, strict=True):
        hosts[tuple(attached[device] for device in devices)].append(host)
    *rest, commonest = sorted((Layout(own, list(devices)) for devices, own in hosts.items()), key=_count)
    return [commonest, *rest]


def _count(layout: Layout) -> int:
    return len(layout.hosts)


def _link(speed: float, lanes: float) -> Link | None:
    return None if finite_or_none(speed * lanes) is None else Link(speed, int(lanes))
