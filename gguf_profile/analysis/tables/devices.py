"""Load times by device, by node and across the fleet, from the passes that each finished."""

from dataclasses import dataclass

import numpy as np

from gguf_profile.analysis.stats import Floats, Percentiles, finite_or_none, int_or_none, medians_by, percentiles
from gguf_profile.analysis.tables.functions import whole_trace_copies
from gguf_profile.analysis.tables.labels import device_labels
from gguf_profile.analysis.tables.pass_table import Array, PassTable
from gguf_profile.ops import Kind


@dataclass(frozen=True)
class Timing:
    """Medians over `n` passes. `seconds` run from the common start to the last byte, and `gb_per_s` is over those."""

    n: int
    seconds: float | None
    gb_per_s: float | None
    own_gb_per_s: float | None
    """Without the time that a device which shares a model or a thread spent on the node's set-up or on the others."""


@dataclass(frozen=True)
class DeviceRow:
    """`copies`, `bytes` and `copy_seconds` are medians over the passes of kind `cache`: warm, if there are any."""

    device: int
    label: str
    """What reports call it on its node, such as "GPU 3"."""
    ordinal: int | None
    host: str | None
    name: str | None
    pci_bus_id: str | None
    numa_node: int | None
    init_seconds: float | None
    cache: str | None
    copies: int | None
    bytes: int | None
    copy_seconds: float | None
    loads: dict[str, Timing]


@dataclass(frozen=True)
class NodeRow:
    """A node's time in a pass is that of its slowest device."""

    host: str
    devices: list[int]
    loads: dict[str, Timing]
    device_seconds: dict[str, Percentiles]


@dataclass(frozen=True)
class FleetRow:
    """Percentiles of the devices' and the nodes' median times."""

    cache: str
    device_seconds: Percentiles | None
    node_seconds: Percentiles | None
    slowest_device: int
    slowest_node: str | None


def _timings(owner: Array, seconds: Floats, own_seconds: Floats, delivered: Floats, count: int) -> list[Timing | None]:
    with np.errstate(divide="ignore", invalid="ignore"):
        figures = (seconds, delivered / seconds / 1e9, delivered / own_seconds / 1e9)
    medians = np.column_stack([medians_by(owner, values, count) for values in figures]).tolist()
    passes = np.bincount(owner, minlength=count).tolist()
    return [Timing(n, *map(finite_or_none, row)) if n else None for n, row in zip(passes, medians, strict=True)]


def main_group(cells: PassTable) -> str | None:
    """The passes that speak for the devices: warm ones, in which storage plays no part, if there are any."""
    return "warm" if "warm" in cells.groups else cells.groups[-1] if cells.groups else None


def device_rows(cells: PassTable) -> list[DeviceRow]:
    count = cells.device_count
    loads: list[dict[str, Timing]] = [{} for _ in range(count)]
    shown: list[str | None] = [None] * count
    copying = np.full((3, count), np.nan)
    copy_ns = np.full(len(cells.device), np.nan) if cells.only_queued else cells.copy_ns
    for group in sorted(cells.groups, key=lambda name: name == main_group(cells)):
        mask = cells.of_group(group)
        device = cells.device[mask]
        timings = _timings(
            device, cells.ready_ns[mask] / 1e9, cells.own_ns[mask] / 1e9, cells.copied_bytes[mask], count
        )
        for number, timing in enumerate(timings):
            if timing:
                loads[number][group], shown[number] = timing, group
        figures = (cells["summary/count"][:, Kind.COPY], cells.copied_bytes, copy_ns)
        for row, values in zip(copying, figures, strict=True):
            row[device] = cells.by_device(values, group)[device]
    copying[:, cells.idle] = 0
    if cells.imported:
        copying = np.array(whole_trace_copies(cells))
    labels = device_labels(cells)
    names = ("ordinal", "host", "name", "pci_bus_id", "numa_node", "init_ns")
    columns = zip(*(cells.of_devices(name).tolist() for name in names), *copying.tolist(), strict=True)
    return [
        DeviceRow(
            device=number,
            label=labels[number],
            ordinal=int_or_none(ordinal),
            host=host or None,
            name=name or None,
            pci_bus_id=bus_id or None,
            numa_node=int_or_none(numa),
            init_seconds=finite_or_none(init_ns / 1e9),
            cache=shown[number],
            copies=int_or_none(copies),
            bytes=int_or_none(size),
            copy_seconds=finite_or_none(copying_ns / 1e9),
            loads=loads[number],
        )
        for number, (ordinal, host, name, bus_id, numa, init_ns, copies, size, copying_ns) in enumerate(columns)
    ]


def _seconds(rows: list[DeviceRow] | list[NodeRow], group: str) -> Floats:
    return np.array([row.loads[group].seconds if group in row.loads else None for row in rows], float)


def node_rows(cells: PassTable, devices: list[DeviceRow], solo: bool) -> list[NodeRow]:
    nodes = [NodeRow(host, own, {}, {}) for host, own in zip(cells.hosts, cells.devices_of_node, strict=True)]
    taken = np.column_stack(
        [np.bincount(cells.node_of_device[own], ~cells.idle[own], minlength=len(nodes)) for own in cells.numbers]
    )
    node_ns = cells.last_end_ns(cells.visit_of)[cells.visit_of]
    for group in cells.groups:
        mask = cells.of_group(group)
        keys = np.column_stack([cells.node_of_device[cells.device], cells.store, cells.repeat])[mask]
        visits, visit_of, sizes = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
        seconds = np.zeros(len(visits))
        np.maximum.at(seconds, visit_of.ravel(), np.nan_to_num(node_ns[mask]) / 1e9)
        # Devices that loaded one at a time have no rate in common.
        delivered = np.bincount(visit_of.ravel(), cells.copied_bytes[mask]) * (np.nan if solo else 1)
        # A visit counts only if every device that its run had on the node finished.
        intact = sizes == taken[visits[:, 0], visits[:, 1]]
        device_seconds = _seconds(devices, group)
        timings = _timings(visits[intact, 0], seconds[intact], seconds[intact], delivered[intact], len(nodes))
        for row, timing in zip(nodes, timings, strict=True):
            if timing and (found := percentiles(device_seconds[row.devices])):
                row.loads[group], row.device_seconds[group] = timing, found
    return nodes


def fleet_rows(cells: PassTable, devices: list[DeviceRow], nodes: list[NodeRow]) -> list[FleetRow]:
    rows = []
    for group in cells.groups:
        by_device, by_node = _seconds(devices, group), _seconds(nodes, group)
        slowest = None if np.isnan(by_node).all() else nodes[int(np.nanargmax(by_node))].host
        slowest_device = int(np.nan_to_num(by_device).argmax())
        rows.append(FleetRow(group, percentiles(by_device), percentiles(by_node), slowest_device, slowest))
    return rows
