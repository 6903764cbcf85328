"""A pass as bars. Where there are too many operations to draw, short ones are merged and long ones never are."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gguf_profile.analysis.charts.views import Calls, View
from gguf_profile.analysis.tables.pass_table import Array, PassTable
from gguf_profile.ops import Kind

_ROW_HEIGHT = 0.84
_LONG_TIMES_P90 = 2


class Bars(NamedTuple):
    device: Array
    lane: Array
    start_seconds: Array
    seconds: Array
    operations: Array
    kind: Array
    """What took most of the bar's time. `Kind.PADDING` is the time between calls."""
    bytes: Array
    """Of a merged bar, those uploaded."""
    longest_seconds: Array
    tensor: Array
    """That of the longest operation, or -1."""


@dataclass(frozen=True)
class Timeline:
    label: str
    devices: list[int]
    """A row for each."""
    bars: Bars
    y: Array
    height: Array
    """Row r is centred on r, and its lanes share it."""
    operations: int
    merged_up_to_seconds: float | None
    """No operation or pause longer than this is inside a merged bar. None if nothing was merged."""
    queued: bool
    """Whether some copies' bars are only the time to queue them."""
    in_turns: bool
    """Whether devices loaded at different times, each timed from its own start."""


class TimelineBuilder:
    def __init__(self, cells: PassTable, view: View, devices: list[int], most_bars: int) -> None:
        self._label, self._devices = view.label, devices
        self._row = np.full(cells.device_count, -1)
        self._row[devices] = np.arange(len(devices))
        own = view.cells[self._row[cells.device[view.cells]] >= 0]
        self._bars_per_op = most_bars / max(1, np.nansum(cells["summary/count"][own]))
        self._parts: list[Bars] = []
        self._merged_ns: list[float] = []
        self._queued, self._in_turns = False, len(np.unique(cells.pass_of[own])) > 1

    def add(self, ops: Calls) -> None:
        drawn = (self._row[ops.device] >= 0) & ~np.isnan(ops.start_ns + ops.duration_ns)
        if not drawn.any():
            return
        ops = ops if drawn.all() else ops.taken(drawn)
        self._queued |= bool(ops.queued.any())
        ops = ops.taken(np.lexsort((ops.start_ns, ops.lane, ops.device)))
        pauses = np.r_[0, ops.start_ns[1:] - (ops.start_ns + ops.duration_ns)[:-1]].clip(0)
        cuts = np.r_[True, (np.diff(ops.device) != 0) | (np.diff(ops.lane) != 0)]
        pauses[cuts] = 0
        if self._bars_per_op >= 1:
            cuts[:] = True
        else:
            cuts |= _cuts(ops, pauses, max(4, int(self._bars_per_op * len(cuts))))
            pauses[cuts] = 0
            alone = cuts & np.r_[cuts[1:], True]
            self._merged_ns.append(max(ops.duration_ns.max(where=~alone, initial=0), pauses.max()))
        self._parts.append(_bars(ops, np.where(cuts, 0, pauses), cuts))

    def result(self) -> Timeline | None:
        if not self._parts:
            return None
        bars = Bars(*map(np.concatenate, zip(*self._parts, strict=True)))
        rows = self._row[bars.device]
        lanes, lane_of = np.unique(np.column_stack([rows, bars.lane]).astype(np.int64), axis=0, return_inverse=True)
        place = (np.arange(len(lanes)) - np.searchsorted(lanes[:, 0], lanes[:, 0]))[lane_of.ravel()]
        height = _ROW_HEIGHT / np.bincount(lanes[:, 0])[rows]
        return Timeline(
            label=self._label,
            devices=self._devices,
            bars=bars,
            y=rows - _ROW_HEIGHT / 2 + place * height,
            height=height,
            operations=int(bars.operations.sum()),
            merged_up_to_seconds=max(self._merged_ns) / 1e9 if bars.operations.max() > 1 else None,
            queued=self._queued,
            in_turns=self._in_turns,
        )


def _cuts(ops: Calls, pauses: Array, most_bars: int) -> Array:
    """Half of the bars are equal slices of time. The rest set apart the longest operations and pauses."""
    lengths = np.r_[ops.duration_ns, pauses]
    rank = max(0, len(lengths) - 1 - most_bars // 4)
    usual = np.sort(ops.duration_ns)[len(ops.duration_ns) * 9 // 10]
    limit = max(np.sort(lengths)[rank], _LONG_TIMES_P90 * usual)
    long = ops.duration_ns > limit
    slices = np.floor(ops.start_ns / max(1, lengths.sum() / (most_bars // 2)))
    return np.asarray(long | (pauses > limit) | np.r_[True, long[:-1] | (np.diff(slices) != 0)])


def _bars(ops: Calls, pauses: Array, cuts: Array) -> Bars:
    firsts, bar_of = np.flatnonzero(cuts), cuts.cumsum() - 1
    counts = np.diff(firsts, append=len(cuts))
    by_kind = np.bincount(bar_of * len(Kind) + ops.kind, ops.duration_ns, len(firsts) * len(Kind))
    by_kind[Kind.PADDING :: len(Kind)] = np.add.reduceat(pauses, firsts)
    longest_ns = np.maximum.reduceat(ops.duration_ns, firsts)
    longest = np.flatnonzero(ops.duration_ns == longest_ns[bar_of])
    longest = longest[np.searchsorted(longest, firsts)]
    uploaded = np.add.reduceat(np.where(ops.kind == Kind.COPY, ops.bytes, 0), firsts)
    start_ns = ops.start_ns[firsts]
    return Bars(
        device=ops.device[firsts],
        lane=ops.lane[firsts],
        start_seconds=start_ns / 1e9,
        seconds=(np.maximum.reduceat(ops.start_ns + ops.duration_ns, firsts) - start_ns) / 1e9,
        operations=counts,
        kind=np.where(counts == 1, ops.kind[firsts], by_kind.reshape(-1, len(Kind)).argmax(axis=1)),
        bytes=np.where(counts == 1, ops.bytes[firsts], uploaded),
        longest_seconds=longest_ns / 1e9,
        tensor=ops.tensor[longest],
    )
