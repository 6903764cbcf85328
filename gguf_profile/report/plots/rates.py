"""Rate against the size of a copy, and against the bytes loaded."""

from collections.abc import Sequence

import numpy as np
from bokeh.models import AdaptiveTicker, ColumnDataSource, DataRange1d, FixedTicker, LayoutDOM

from gguf_profile.analysis.charts.rates import SLICES, LoadRates, SizeRates
from gguf_profile.report.plots.frame import Frame, Look, add_legend, cache_colour, hover, spelled, ticks
from gguf_profile.text import counted

_UNTIMED = "the copies were only queued, or their sizes are unknown, so no rate can be given for them"
_NO_COPY = "no pass with a copy was finished"
_HEIGHT = 280


def by_size(frame: Frame, passes: Sequence[SizeRates]) -> LayoutDOM:
    untimed = sum(one.untimed_copies for one in passes)
    if not (drawn := [one for one in passes if len(one.copies)]):
        return frame.nothing(_UNTIMED if untimed else _NO_COPY)
    low, high = min(one.gb_per_s.min() for one in drawn), max(one.gb_per_s.max() for one in drawn)
    plot = frame.plot(
        _HEIGHT,
        f"{counted(sum(int(one.copies.sum()) for one in drawn), 'copy', 'copies')}. Those of like size and rate "
        "share a dot, which is larger for more of them.",
        f"Left out: {counted(untimed, 'copy', 'copies')} only queued, or of unknown size." if untimed else None,
        x_axis_type="log",
        y_axis_type="log",
        x_range=DataRange1d(range_padding=0.2, default_span=2),
        y_range=(low / 2, high * 2),
        x_axis_label="Size of the copy",
        y_axis_label="Rate of the copy",
    )
    plot.xaxis.update(ticker=FixedTicker(ticks=[4**power for power in range(22)]), formatter=ticks("bytes"))
    marks = [step * 10.0**power for power in range(-12, 7) for step in ((1,) if high > 1000 * low else (1, 2, 5))]
    plot.yaxis.update(ticker=FixedTicker(ticks=marks), formatter=ticks("rate"))
    legend = {}
    for one in drawn:
        dots = np.interp(one.copies, [1, 10, 100, 10_000, 1_000_000], [5, 8, 11, 15, 19])
        source = ColumnDataSource({"bytes": one.bytes, "rate": one.gb_per_s, "copies": one.copies, "dot": dots})
        look: Look = {"color": cache_colour(one.cache), "alpha": 0.5, "muted_alpha": 0.05, "name": one.cache}
        legend[one.cache] = [plot.scatter("bytes", "rate", size="dot", source=source, **look)]
    tips = {"Pass": "$name", "Copies": "@copies{0,0}", "Mean size": "@bytes{custom}", "Rate": "@rate{custom}"}
    hover(plot, plot.renderers, tips, bytes=spelled("bytes"), rate=spelled("rate"))
    add_legend(plot, legend)
    return plot


def by_bytes_loaded(frame: Frame, passes: Sequence[LoadRates], labels: Sequence[str]) -> LayoutDOM:
    devices = len(labels)
    untimed = max((one.untimed_devices for one in passes), default=0)
    if not (drawn := [one for one in passes if len(one.to_bytes)]):
        return frame.nothing(_UNTIMED if untimed else _NO_COPY)
    spread = " The line is the average; the band reaches the slowest and the fastest." if devices > 1 else ""
    plot = frame.plot(
        _HEIGHT,
        f"In {SLICES} equal steps, with all waiting counted.{spread}",
        f"Left out: {counted(untimed, 'device')} with copies only queued, or of unknown size." if untimed else None,
        x_range=DataRange1d(start=0, range_padding=0),
        y_range=DataRange1d(start=0),
        x_axis_label="Loaded so far, on each device",
        y_axis_label="Rate of one device",
    )
    plot.xaxis.update(ticker=AdaptiveTicker(base=2, mantissas=[1], min_interval=1), formatter=ticks("bytes"))
    plot.yaxis.formatter = ticks("rate")
    legend, lines = {}, []
    for one in drawn:
        rates = {"rate": one.gb_per_s, "least": one.min_gb_per_s, "most": one.max_gb_per_s}
        who = [labels[device] for device in one.slowest_device]
        source = ColumnDataSource({"left": one.from_bytes, "right": one.to_bytes, "who": who, **rates})
        look: Look = {"source": source, "name": one.cache, "muted_alpha": 0.03}
        colour = cache_colour(one.cache)
        band = plot.quad("left", "right", "most", "least", fill_color=colour, fill_alpha=0.2, line_color=None, **look)
        lines.append(plot.segment("left", "rate", "right", "rate", color=colour, line_width=3, **look))
        legend[one.cache] = [band, lines[-1]]
    tips = {"Pass": "$name", "Up to": "@right{custom}", "Rate": "@rate{custom}"}
    tips |= {"Slowest": "@least{custom}, @who"} if devices > 1 else {}
    hover(plot, lines, tips, right=spelled("bytes"), rate=spelled("rate"), least=spelled("rate"))
    plot.hover.mode = "vline"
    add_legend(plot, legend)
    return plot
