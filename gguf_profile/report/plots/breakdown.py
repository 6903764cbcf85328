"""Time by layer, by role or by type."""

from collections.abc import Sequence

from bokeh.models import AdaptiveTicker, ColumnDataSource, CustomJSTickFormatter, DataRange1d, FixedTicker, LayoutDOM
from bokeh.plotting import figure

from gguf_profile.analysis.charts.breakdowns import NO_LAYER, NO_TENSOR, Breakdown
from gguf_profile.report.breakdowns import COLUMNS, NOT_BROKEN_DOWN, QUEUED, SUMMED, figures, lacks_rates
from gguf_profile.report.layout import shown
from gguf_profile.report.plots.frame import GREY, Frame, cache_colour, hover, tabs, ticks
from gguf_profile.text import printable

_MOST_ROWS, _MOST_LAYERS = 24, 1000
_LONGEST_LABEL = 32


def draw(frame: Frame, breakdowns: Sequence[Breakdown]) -> LayoutDOM:
    if not breakdowns:
        return frame.nothing(NOT_BROKEN_DOWN)
    return tabs({one.shown_pass: _plot(frame, one) for one in breakdowns})


def _plot(frame: Frame, breakdown: Breakdown) -> figure:
    layers = breakdown.by == "layer"
    # A pipeline's reads and waits serve many tensors at once, and their bar would dwarf the rest.
    own = [part for part in breakdown.parts if part.tensors]
    rest = [shown(part.share, "{:.1%}".format) for part in breakdown.parts if not part.tensors]
    parts = own[: _MOST_LAYERS if layers else _MOST_ROWS]
    more = len(own) - len(parts)
    notes = [
        f"{SUMMED} Not drawn: {rest[0]} of the time, in calls for {NO_TENSOR}." if rest else SUMMED,
        QUEUED if lacks_rates(breakdown) else None,
        f"{more:,} more in `report --by {breakdown.by}`." if more else None,
    ]
    rows = list(map(figures, parts))
    names = [printable(part.name) for part in parts]
    source = ColumnDataSource(
        {
            "at": list(range(len(parts))),
            "part": names,
            "seconds": [float("nan") if part.seconds is None else part.seconds for part in parts],
            "colour": [cache_colour(breakdown.cache) if part.name != NO_LAYER else GREY for part in parts],
            "label": [f"{row[4]} of the time, {row[2]}" for row in rows],
            **{f"c{index}": list(column) for index, column in enumerate(zip(*rows, strict=True))},
        }
    )
    if layers:
        plot = frame.plot(180, *notes, x_range=(-0.7, len(parts) - 0.3), y_range=DataRange1d(start=0))
        plot.vbar("at", 0.8, "seconds", source=source, color="colour", name="parts")
        named, timed = plot.xaxis, plot.yaxis
        named.update(axis_label="Layer (grey: outside the layers)", ticker=AdaptiveTicker(min_interval=1))
        labels = [name if name.isdecimal() else "" for name in names]
    else:
        across = DataRange1d(start=0, range_padding=0.7)
        plot = frame.plot(22 * len(parts), *notes, zoom=False, x_range=across, y_range=(len(parts) - 0.5, -0.5))
        plot.hbar("at", 0.75, "seconds", source=source, color="colour", name="parts")
        plot.text("seconds", "at", "label", source=source, x_offset=6, text_baseline="middle", text_font_size="11px")
        named, timed = plot.yaxis, plot.xaxis
        named.ticker = FixedTicker(ticks=list(range(len(parts))))
        labels = [name if len(name) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL - 1]}…" for name in names]
    named.formatter = CustomJSTickFormatter(args={"labels": labels}, code='return labels[tick] ?? ""')
    timed.update(axis_label="Time in calls", formatter=ticks("seconds"))
    plot.grid.visible = False
    tips = {breakdown.by.capitalize(): "@part"} | {title: f"@c{index}" for index, title in enumerate(COLUMNS)}
    hover(plot, plot.renderers[:1], tips)
    return plot
