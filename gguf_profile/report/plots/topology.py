"""A tree for each kind of node: the node, its NUMA nodes, and their devices."""

import itertools
from collections.abc import Sequence

from bokeh.models import LayoutDOM

from gguf_profile.analysis.charts.topology import Attachment, NodeTopology
from gguf_profile.report.plots.frame import GREY, Frame, Look
from gguf_profile.system.topology import Link
from gguf_profile.text import counted, listed, printable
from gguf_profile.units import three_digits

_MOST_LAYOUTS = 6
_ROW_PIXELS = 40
_NODE_X, _NUMA_X, _DEVICE_X = 0.005, 0.24, 0.44


def draw(frame: Frame, layouts: Sequence[NodeTopology], in_ram: bool) -> LayoutDOM:
    boxes: list[tuple[float, int, str]] = []
    wires: list[tuple[list[float], list[int]]] = []
    row = 0
    for layout in layouts[:_MOST_LAYOUTS]:
        top = row
        alike = f"\n{len(layout.hosts):,} nodes alike" if len(layout.hosts) > 1 else ""
        boxes.append((_NODE_X, top, printable(listed([host or "unnamed node" for host in layout.hosts], 1)) + alike))
        for (numa, cpus), devices in itertools.groupby(layout.devices, lambda one: (one.numa_node, one.cpus)):
            first = row
            memory = f"NUMA node {'unknown' if numa is None else numa}"
            boxes.append((_NUMA_X, first, f"{memory}\nfed by CPUs {printable(cpus) or 'unknown'}"))
            wires.append(_elbow(_NODE_X, top, _NUMA_X, first))
            for device in devices:
                boxes.append((_DEVICE_X, row, _describe(device, in_ram)))
                wires.append(_elbow(_NUMA_X, first, _DEVICE_X, row))
                row += 1
    more = len(layouts[_MOST_LAYOUTS:])
    note = f"{counted(more, 'more kind')} of node not drawn; the store has every device's place." if more else None
    plot = frame.drawing(_ROW_PIXELS * row, note, x_range=(0, 1), y_range=(row - 0.5, -0.5))
    plot.multi_line(*map(list, zip(*wires, strict=True)), color=GREY)
    look: Look = {"background_fill_color": "#f3f5f8", "border_line_color": GREY, "border_radius": 4, "padding": (6, 3)}
    plot.text(*map(list, zip(*boxes, strict=True)), anchor="center_left", text_font_size="12px", name="boxes", **look)
    return plot


def _elbow(left: float, top: int, right: float, bottom: int) -> tuple[list[float], list[int]]:
    return [left, right - 0.015, right - 0.015, right], [top, top, bottom, bottom]


def _describe(device: Attachment, in_ram: bool) -> str:
    shared = f", fed by {device.processes} processes" if device.processes > 1 else ""
    if in_ram:
        return f"RAM, in place of a GPU{shared}"
    what = ": ".join(filter(None, ["GPU" if device.ordinal is None else f"GPU {device.ordinal}", device.name]))
    place = f" at {device.pci_bus_id}" if device.pci_bus_id else ""
    return f"{printable(what + place)}{shared}\nslot: {_link(device.slot)}; under load: {_link(device.under_load)}"


def _link(link: Link | None) -> str:
    return "unknown" if link is None else f"{link}, at most {three_digits(link.gb_per_s)} GB/s"
