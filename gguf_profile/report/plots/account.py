"""Where the time went: a bar for each part of a load's account."""

from collections.abc import Sequence

from bokeh.models import ColumnDataSource, CustomJSTickFormatter, FixedTicker, LayoutDOM
from bokeh.plotting import figure

from gguf_profile.analysis.account import Account, Cause
from gguf_profile.report.plots.frame import GREY, Frame, cache_colour, tabs, ticks
from gguf_profile.units import format_seconds

_SMALLEST_SHARE = 0.001


def draw(frame: Frame, accounts: Sequence[Account], imported: bool) -> LayoutDOM:
    if not accounts:
        return frame.nothing("there is no load time")
    slowest_first = sorted(accounts, key=lambda account: -account.seconds)
    return tabs(
        {
            f"{'load' if imported else one.cache}, {format_seconds(one.seconds)}": _plot(frame, one)
            for one in slowest_first
        }
    )


def _plot(frame: Frame, account: Account) -> figure:
    parts = [part for part in account.parts if part.seconds >= _SMALLEST_SHARE * account.seconds]
    source = ColumnDataSource(
        {
            "at": list(range(len(parts))),
            "seconds": [part.seconds for part in parts],
            "colour": [GREY if part.cause == Cause.UNEXPLAINED else cache_colour(account.cache) for part in parts],
            "label": [f"{format_seconds(part.seconds)}, {part.seconds / account.seconds:.0%}" for part in parts],
        }
    )
    across, down = (0, 1.3 * parts[0].seconds), (len(parts) - 0.5, -0.5)
    plot = frame.plot(24 * len(parts), zoom=False, x_range=across, y_range=down)
    plot.hbar("at", 0.75, "seconds", source=source, color="colour", name="parts")
    plot.text("seconds", "at", "label", source=source, x_offset=6, text_baseline="middle", text_font_size="11px")
    names = CustomJSTickFormatter(args={"labels": [part.label for part in parts]}, code='return labels[tick] ?? ""')
    plot.yaxis.update(ticker=FixedTicker(ticks=list(range(len(parts)))), formatter=names)
    plot.xaxis.formatter = ticks("seconds")
    plot.grid.visible = False
    return plot
