"""Everything that a report says of one run, or of several joined."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gguf_profile.analysis.cells import Cells
from gguf_profile.analysis.functions import FunctionRow, function_rows
from gguf_profile.analysis.likeness import check_joinable
from gguf_profile.analysis.loads import Load, Pass, list_passes, sum_up_loads
from gguf_profile.analysis.operations import OperationRow, operation_rows
from gguf_profile.analysis.places import DeviceRow, FleetRow, NodeRow, device_rows, fleet_rows, node_rows
from gguf_profile.analysis.stragglers import Straggler, crowded_nodes, find_stragglers
from gguf_profile.analysis.traced import TracedDevice, traced_devices
from gguf_profile.store import Store
from gguf_profile.text import listed
from gguf_profile.units import three_digits


@dataclass(frozen=True)
class Finding:
    id: str
    devices: list[int]
    message: str


@dataclass(frozen=True)
class Summary:
    """`report --json` is this, field for field."""

    stores: list[str]
    source: str
    backend: str | None
    gpu_measured: bool | None
    complete: bool
    failure: str | None
    sample: bool
    model: dict[str, Any] | None
    config: dict[str, Any]
    trace: dict[str, Any] | None
    loads: list[Load]
    passes: list[Pass]
    fleet: list[FleetRow]
    nodes: list[NodeRow]
    devices: list[DeviceRow]
    operations: list[OperationRow]
    functions: list[FunctionRow]
    traced: list[TracedDevice]
    stragglers: list[Straggler]
    findings: list[Finding]
    notes: list[str]


def summarize(stores: Sequence[Store]) -> Summary:
    join_notes = check_joinable(stores)
    cells, first = Cells(stores), stores[0].attributes
    config = first.get("config") or {}
    serial, solo = (config.get("schedule") == name for name in ("serial", "solo"))
    passes = list_passes(cells, serial)
    devices = device_rows(cells)
    nodes = node_rows(cells, devices, solo)
    stragglers = find_stragglers(cells, serial)
    notes = [note for store in stores for note in store.attributes.get("notes", [])] + join_notes
    if crowded := [host for host, crowded in zip(cells.hosts, crowded_nodes(cells), strict=True) if crowded]:
        notes.append(f"More workers than cores on {listed(crowded, 3)}: times include waiting for a CPU.")
    return Summary(
        stores=[str(store.path) for store in stores],
        backend=first.get("backend"),
        gpu_measured=first.get("gpu_measured"),
        complete=all(store.attributes["complete"] for store in stores),
        failure=next(filter(None, (store.attributes.get("failure") for store in stores)), None),
        sample=any(store.attributes.get("sample") for store in stores),
        model=first.get("model"),
        config=config,
        source=first["source"],
        trace=first.get("trace"),
        traced=traced_devices(cells) if cells.imported else [],
        functions=function_rows(cells) if cells.imported else [],
        loads=sum_up_loads(cells, passes),
        passes=passes,
        fleet=fleet_rows(cells, devices, nodes),
        nodes=nodes,
        devices=devices,
        operations=[] if cells.imported else operation_rows(cells),
        stragglers=stragglers,
        findings=[_straggler_finding(straggler, devices) for straggler in stragglers],
        notes=list(dict.fromkeys(notes)),
    )


def _straggler_finding(straggler: Straggler, devices: list[DeviceRow]) -> Finding:
    device = devices[straggler.devices[0]]
    where = ", ".join(filter(None, [straggler.host, device.pci_bus_id]))
    who = f"Node {straggler.host}" if straggler.whole_node else f"Device {device.device} ({where})"
    return Finding(
        "straggler",
        straggler.devices,
        f"{who} loads at {three_digits(straggler.gb_per_s)} GB/s{' a device' if straggler.whole_node else ''} "
        f"{straggler.cache}, against {three_digits(straggler.peers_gb_per_s)} for its {straggler.peers:,} peers.",
    )
