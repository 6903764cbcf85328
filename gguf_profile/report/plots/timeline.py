"""A row of bars for each device."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from bokeh.models import AdaptiveTicker, ColumnDataSource, CustomJSHover, CustomJSTickFormatter, DataRange1d, LayoutDOM
from bokeh.plotting import figure

from gguf_profile.analysis import Summary
from gguf_profile.analysis.charts.timeline import Timeline
from gguf_profile.ops import Kind
from gguf_profile.report.plots.frame import Frame, Look, add_legend, device_labels, hover, spelled, tabs, ticks
from gguf_profile.text import counted, printable
from gguf_profile.units import format_seconds

_KINDS = {
    Kind.COPY: ("copy to the device", "#2a6fb0"),
    Kind.ALLOC: ("allocate", "#e69f00"),
    Kind.READ: ("read the file", "#009e73"),
    Kind.MAP: ("map the file", "#7cb342"),
    Kind.OPEN: ("open the file", "#8d6e63"),
    Kind.MEMSET: ("fill with zeros", "#56b4e9"),
    Kind.WAIT: ("wait", "#cc79a7"),
    Kind.PIN: ("pin memory", "#d55e00"),
    Kind.FREE: ("free", "#b5a642"),
    Kind.COPY_BACK: ("copy from the device", "#6a51a3"),
    Kind.COPY_OTHER: ("other copy", "#9e9ac8"),
    Kind.OTHER: ("other call", "#555555"),
    Kind.PADDING: ("between calls", "#cccccc"),
}
_TIPS = {"Tensor": "@tensor{custom}", "Call": "$name", "Size": "@bytes{custom}", "Took": "@width{custom}"}
_MERGED_TIPS = {
    "Merged": "@operations{0,0} operations, mostly: $name",
    "Copied": "@bytes{custom} in @width{custom}",
    "Longest": "@longest{custom}",
    "Its tensor": "@tensor{custom}",
}
_ROW_PIXELS, _MOST_PIXELS = 34, 1024


def draw(frame: Frame, summary: Summary, timelines: Sequence[Timeline], tensors: Mapping[int, str]) -> LayoutDOM:
    if not timelines:
        return frame.nothing("no operation with a known time was stored")
    labels = device_labels(summary)
    names = {str(at): printable(tensors[at]) for one in timelines for at in one.bars.tensor.tolist() if at >= 0}
    formatters = {
        "device": CustomJSHover(args={"labels": labels}, code="return labels[value]"),
        "tensor": CustomJSHover(args={"names": names}, code='return names[value] ?? "none"'),
        "bytes": spelled("bytes"),
        **dict.fromkeys(("x", "width", "longest"), spelled("seconds")),
    }
    since = "its process's load began" if summary.imported else "the start"
    return tabs({one.label: _plot(frame, one, labels, since, formatters) for one in timelines})


def _merging(timeline: Timeline) -> str | None:
    if timeline.merged_up_to_seconds is None:
        return None
    return (
        f"Downsampled: {counted(timeline.operations, 'operation')} in {counted(len(timeline.y), 'bar')}. Pale bars "
        f"merge several; any operation or pause over {format_seconds(timeline.merged_up_to_seconds)} stands alone."
    )


def _plot(
    frame: Frame, timeline: Timeline, labels: Sequence[str], since: str, formatters: Mapping[str, CustomJSHover]
) -> figure:
    rows = len(timeline.devices)
    plot = frame.plot(
        min(_ROW_PIXELS * max(rows, 3), max(_ROW_PIXELS * 16, min(4 * rows, _MOST_PIXELS))),
        _merging(timeline),
        "Copies were queued: their bars are the time to ask for them, not to move them." if timeline.queued else None,
        "These devices took turns, or ran apart: each is drawn from its own start." if timeline.in_turns else None,
        x_range=DataRange1d(start=0, range_padding=0.02),
        y_range=(rows - 0.5, -0.5),
        x_axis_label=f"Time since {since}",
    )
    plot.xaxis.formatter = ticks("seconds")
    plot.yaxis.ticker = AdaptiveTicker(min_interval=1, desired_num_ticks=min(rows, 20))
    shown = [labels[device] for device in timeline.devices]
    plot.yaxis.formatter = CustomJSTickFormatter(args={"labels": shown}, code='return labels[tick] ?? ""')
    plot.ygrid.visible = False

    bars, legend = timeline.bars, defaultdict(list)
    columns = {
        "x": bars.start_seconds,
        "width": bars.seconds.astype(np.float32),
        "y": timeline.y.astype(np.float32),
        "height": timeline.height.astype(np.float32),
        "device": bars.device.astype(np.int32),
        "tensor": bars.tensor,
        "bytes": bars.bytes.astype(np.float32),
    }
    of_merged = {"operations": bars.operations.astype(np.int32), "longest": bars.longest_seconds.astype(np.float32)}
    for merged in (True, False):
        renderers = []
        for kind, (name, colour) in _KINDS.items():
            if (own := (bars.kind == kind) & ((bars.operations > 1) == merged)).any():
                data = {key: values[own] for key, values in (columns | of_merged if merged else columns).items()}
                # Neighbours differ in shade. An outline would make a call of microseconds look a pixel long.
                data["shade"] = np.resize(np.array((0.32, 0.36) if merged else (1, 0.82), np.float32), own.sum())
                look: Look = {"fill_color": colour, "fill_alpha": "shade", "line_color": None, "muted_alpha": 0.05}
                source = ColumnDataSource(data)
                renderers.append(plot.block("x", "y", "width", "height", source=source, name=name, **look))
                legend[name].append(renderers[-1])
        tips = _MERGED_TIPS if merged else _TIPS
        hover(plot, renderers, {"Device": "@device{custom}", **tips, "Began at": "@x{custom}"}, **formatters)
    add_legend(plot, legend)
    return plot
