"""All that the plots show, from one reading of the operations. Its size does not grow with their number."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gguf_profile.analysis.charts.breakdowns import Breakdown, BreakdownsBuilder
from gguf_profile.analysis.charts.rates import LoadRates, LoadRatesBuilder, SizeRates, SizeRatesBuilder
from gguf_profile.analysis.charts.timeline import Timeline, TimelineBuilder
from gguf_profile.analysis.charts.topology import NodeTopology, layouts
from gguf_profile.analysis.charts.views import View, choose_views, operations
from gguf_profile.analysis.stats import int_or_none
from gguf_profile.analysis.summary import Summary
from gguf_profile.analysis.tables.pass_table import PassTable
from gguf_profile.errors import UsageError

MOST_BARS = 40_000
MOST_BARS_BESIDE_FLEET = 12_000
MOST_ROWS = 16
CLOSE_UP_ROWS = 8


@dataclass(frozen=True)
class Charts:
    timelines: list[Timeline]
    """Of every device or, of more than `MOST_ROWS`, of those that were asked for or stand out."""
    fleet_timelines: list[Timeline]
    """Of every device, where `timelines` has only some."""
    tensor_names: dict[int, str]
    """Of the tensors that the bars name."""
    size_rates: list[SizeRates]
    load_rates: list[LoadRates]
    breakdowns: list[Breakdown]
    layouts: list[NodeTopology]
    trial: int | None


def chart(cells: PassTable, summary: Summary, devices: Sequence[int] | None = None) -> Charts:
    everyone = list(range(cells.device_count))
    if devices is not None and not (len(devices) and set(devices) <= set(everyone)):
        raise UsageError(f"devices: name one or more of this run's, which are numbered from 0 to {everyone[-1]}.")
    views, tensors = choose_views(cells), cells.tables("tensors")[0]
    timelines, fleet, size_rates, load_rates, breakdowns = [], [], [], [], []
    for view in views:
        chosen = sorted(map(int, set(devices))) if devices is not None else _outstanding(cells, summary, view)
        with_fleet = len(chosen) < len(everyone)
        most_bars = MOST_BARS_BESIDE_FLEET if with_fleet and devices is None else MOST_BARS
        close = TimelineBuilder(cells, view, chosen, most_bars // len(views))
        wide = TimelineBuilder(cells, view, everyone, MOST_BARS // len(views))
        sizes, loaded, parts = SizeRatesBuilder(view), LoadRatesBuilder(cells, view), BreakdownsBuilder(view, tensors)
        adders = [close.add, *[wide.add] * with_fleet, *[sizes.add, loaded.add, parts.add] * view.typical]
        for ops in operations(cells, view):
            for add in adders:
                add(ops)
        timelines += list(filter(None, [close.result()]))
        fleet += list(filter(None, [wide.result()]))
        if view.typical:
            size_rates.append(sizes.result())
            load_rates.append(loaded.result())
            breakdowns += parts.result()
    named = {tensor for timeline in timelines + fleet for tensor in timeline.bars.tensor.tolist() if tensor >= 0}
    names = {tensor: str(tensors["name"][tensor]) for tensor in sorted(named)}
    return Charts(
        timelines,
        fleet,
        names,
        size_rates,
        load_rates,
        breakdowns,
        layouts(cells),
        int_or_none(cells["trial"].max(initial=0)) if len(cells.device) else None,
    )


def _outstanding(cells: PassTable, summary: Summary, view: View) -> list[int]:
    """Devices that a finding singles out, then the slowest, and last a middling one to set them against."""
    if cells.device_count <= MOST_ROWS:
        return list(range(cells.device_count))
    slowest = cells.device[view.cells[np.argsort(-np.nan_to_num(cells.own_ns[view.cells]))]].tolist()
    few = [finding.devices[0] for finding in summary.findings if 0 < len(finding.devices) <= CLOSE_UP_ROWS]
    first = list(dict.fromkeys(few[: CLOSE_UP_ROWS // 2] + slowest))[: CLOSE_UP_ROWS - 1]
    return list(dict.fromkeys([*first, slowest[len(slowest) // 2]]))
