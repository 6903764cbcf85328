"""How each node's devices are attached. Nodes that are alike share one layout."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from gguf_profile.analysis.stats import int_or_none
from gguf_profile.analysis.tables.labels import device_gpus
from gguf_profile.analysis.tables.links import device_links
from gguf_profile.analysis.tables.pass_table import PassTable
from gguf_profile.system.topology import Link


class Attachment(NamedTuple):
    """One GPU, however many processes fed it."""

    name: str
    pci_bus_id: str
    ordinal: int | None
    processes: int
    numa_node: int | None
    cpus: str
    slot: Link | None
    under_load: Link | None
    """The best that any pass saw."""


@dataclass(frozen=True)
class NodeTopology:
    hosts: list[str]
    devices: list[Attachment]


def layouts(cells: PassTable) -> list[NodeTopology]:
    """The commonest first, and then the rarest, since those are the nodes to look at."""
    gpus, links = device_gpus(cells), device_links(cells)
    processes = Counter(gpus)
    columns = zip(*(cells.of_devices(name).tolist() for name in ("name", "numa_node", "cpus")), strict=True)
    attached = [
        Attachment(name, gpu[1], gpu[2], processes[gpu], int_or_none(numa), cpus, link.slot, link.under_load)
        for gpu, link, (name, numa, cpus) in zip(gpus, links, columns, strict=True)
    ]
    hosts = defaultdict(list)
    for host, devices in zip(cells.hosts, cells.devices_of_node, strict=True):
        hosts[tuple({gpus[device]: attached[device] for device in devices}.values())].append(host)
    *rest, commonest = sorted((NodeTopology(own, list(devices)) for devices, own in hosts.items()), key=_count)
    return [commonest, *rest]


def _count(layout: NodeTopology) -> int:
    return len(layout.hosts)
