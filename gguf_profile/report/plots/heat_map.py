"""Each device's rate, by its node and its place there."""

from bokeh.models import ColumnDataSource, CustomJSTickFormatter, FixedTicker, LayoutDOM, LinearColorMapper
from bokeh.models.annotations.legends import ColorBar
from bokeh.palettes import Viridis256
from bokeh.plotting import figure
from bokeh.transform import transform

from gguf_profile.analysis import Summary
from gguf_profile.report.layout import UNKNOWN, shown
from gguf_profile.report.plots.frame import Frame, hover, tabs, ticks
from gguf_profile.text import printable
from gguf_profile.units import format_seconds, three_digits

_MOST_ROWS, _MOST_LABELS = 16, 64
_OWN_CALLS = "These are rates in each device's own reads and copies, without the node's set-up or the others' turns."


def draw(frame: Frame, summary: Summary) -> LayoutDOM:
    if not summary.fleet:
        return frame.nothing("no device finished a pass")
    imported = summary.imported
    return tabs({"load" if imported else row.cache: _plot(frame, summary, row.cache) for row in summary.fleet})


def _plot(frame: Frame, summary: Summary, cache: str) -> figure:
    places = [(at, *place) for at, node in enumerate(summary.nodes) for place in enumerate(node.devices)]
    devices = [summary.devices[device] for _, _, device in places]
    timings = [device.loads.get(cache) for device in devices]
    rates = [timing.own_gb_per_s if timing else None for timing in timings]
    if not any(rates):
        return frame.nothing("the bytes that were loaded, or their times, are unknown")
    source = ColumnDataSource(
        {
            "node": [node for node, _, _ in places],
            "place": [place for _, place, _ in places],
            "rate": [float("nan") if rate is None else rate for rate in rates],
            "label": [UNKNOWN if rate is None else f"{three_digits(rate)} GB/s" for rate in rates],
            "device": [printable(device.label) for device in devices],
            "where": [printable(", ".join(filter(None, [one.host, one.pci_bus_id])) or UNKNOWN) for one in devices],
            "took": [shown(timing.seconds if timing else None, format_seconds) for timing in timings],
        }
    )
    counts = {"node": len(summary.nodes), "place": max(len(node.devices) for node in summary.nodes)}
    x, y = ("place", "node") if counts["node"] <= _MOST_ROWS else ("node", "place")
    plot = frame.plot(
        max(70, min(34 * counts[y], 544)),
        "Each device's median over the passes. Darker is slower; grey has no rate.",
        _OWN_CALLS if any(one and one.own_gb_per_s != one.gb_per_s for one in timings) else None,
        x_range=(-0.5, counts[x] - 0.5),
        y_range=(counts[y] - 0.5, -0.5),
        zoom=x == "node",
    )
    plot.grid.visible = False
    # From zero, so that a difference of a few percent does not look like a fault.
    colours = LinearColorMapper(palette=Viridis256, low=0, high=max(filter(None, rates)), nan_color="#d0d0d0")
    fill = transform("rate", colours)
    cells = plot.rect(x, y, 1, 1, source=source, fill_color=fill, line_color="white", line_width=0.5, name="devices")
    if counts[x] <= _MOST_ROWS:
        ink = transform("rate", colours.clone(palette=["white", "black"], nan_color="black"))
        plot.text(x, y, "label", source=source, anchor="center", text_font_size="11px", text_color=ink)
    plot.add_layout(ColorBar(color_mapper=colours, height=8, formatter=ticks("rate"), padding=4), "below")
    hover(plot, [cells], {"Device": "@device (@where)", "Rate": "@label", "Loaded after": "@took"})

    axes = {x: plot.xaxis, y: plot.yaxis}
    axes["place"].ticker = FixedTicker(ticks=list(range(counts["place"])))
    names = {(place, printable(device.label)) for (_, place, _), device in zip(places, devices, strict=True)}
    if len(names) == counts["place"]:
        labels = [label.replace(" process", "\nprocess") if x == "place" else label for _, label in sorted(names)]
        axes["place"].formatter = CustomJSTickFormatter(args={"labels": labels}, code="return labels[tick]")
    else:
        axes["place"].axis_label = "Place among the node's devices"
    hosts = [printable(node.host or UNKNOWN) for node in summary.nodes]
    axes["node"].update(
        ticker=FixedTicker(ticks=list(range(0, len(hosts), 1 + len(hosts) // _MOST_LABELS))),
        formatter=CustomJSTickFormatter(args={"hosts": hosts}, code="return hosts[tick]"),
        major_label_orientation="vertical" if x == "node" else "horizontal",
    )
    return plot
