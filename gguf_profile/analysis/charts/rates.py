"""How the rate of a pass varies with the size of a copy, and with the bytes loaded so far."""

from dataclasses import dataclass

import numpy as np

from gguf_profile.analysis.charts.views import Calls, View, origins_ns
from gguf_profile.analysis.tables.pass_table import Array, PassTable
from gguf_profile.ops import Kind

SLICES = 40
_SIZES_PER_OCTAVE, _RATES_PER_OCTAVE = 4, 8


@dataclass(frozen=True)
class SizeRates:
    """Copies of like size and like rate make one point, so one that was far slower than the rest keeps its own."""

    cache: str
    bytes: Array
    gb_per_s: Array
    copies: Array
    untimed_copies: int
    """Left out: only queued, or of no known size."""


@dataclass(frozen=True)
class LoadRates:
    """Over the devices, the rate in each slice of the bytes loaded. All the time that passed counts."""

    cache: str
    from_bytes: Array
    to_bytes: Array
    gb_per_s: Array
    """The devices' bytes over their time. A median would hide pauses that each device meets at another point."""
    min_gb_per_s: Array
    max_gb_per_s: Array
    slowest_device: Array
    untimed_devices: int
    """Left out: the end or the size of one of their copies is unknown."""


class SizeRatesBuilder:
    def __init__(self, view: View) -> None:
        self._cache = view.cache
        self._keys, self._sums = np.zeros(0), np.zeros((3, 0))
        self._untimed = 0

    def add(self, ops: Calls) -> None:
        timed = (ops.copy_ns > 0) & (ops.bytes > 0)
        self._untimed += int(((ops.kind == Kind.COPY) & np.isnan(ops.copy_ns + ops.bytes)).sum())
        sizes, times = ops.bytes[timed], ops.copy_ns[timed]
        keys = np.rint(np.log2(sizes) * _SIZES_PER_OCTAVE) * 4096 + np.rint(np.log2(sizes / times) * _RATES_PER_OCTAVE)
        keys = np.r_[self._keys, keys]
        self._keys = np.unique(keys)
        point = np.searchsorted(self._keys, keys)
        added = zip(self._sums, (np.ones(len(sizes)), sizes, times), strict=True)
        self._sums = np.array([np.bincount(point, np.r_[old, new]) for old, new in added])

    def result(self) -> SizeRates:
        copies, sizes, times = self._sums
        return SizeRates(self._cache, sizes / copies, sizes / times, copies.astype(int), self._untimed)


class LoadRatesBuilder:
    def __init__(self, cells: PassTable, view: View) -> None:
        self._cache = view.cache
        devices, totals = cells.device[view.cells], np.zeros(cells.device_count)
        totals[devices] = np.nan_to_num(cells.copied_bytes[view.cells])
        self._edges = np.linspace(0, totals.max(), SLICES + 1)
        self._marks = np.minimum(self._edges, totals[:, None])
        self._reached_ns = np.full(self._marks.shape, np.nan)
        self._reached_ns[devices, 0] = (cells["start_lag_ns"] - origins_ns(cells))[view.cells]
        self._bytes, self._ns = np.zeros(cells.device_count), self._reached_ns[:, 0].copy()
        self._untimed: set[int] = set()

    def add(self, ops: Calls) -> None:
        copies = ops.taken(ops.kind == Kind.COPY)
        firsts = np.flatnonzero(np.diff(copies.device, prepend=-1)).tolist()
        for first, stop in zip(firsts, [*firsts[1:], len(copies.device)], strict=False):
            device, own = copies.device[first], copies.taken(first + np.argsort(copies.start_ns[first:stop]))
            if device in self._untimed or np.isnan(own.start_ns + own.copy_ns + own.bytes).any():
                self._untimed.add(device)
                self._reached_ns[device] = np.nan
                continue
            at_ns, arrived = _course(own, self._ns[device])
            loaded = self._bytes[device] + arrived
            self._bytes[device], self._ns[device] = loaded[-1], at_ns[-1]
            passed = (self._marks[device] > loaded[0]) & (self._marks[device] <= loaded[-1])
            self._reached_ns[device, passed] = _first_reached(self._marks[device, passed], loaded, at_ns)

    def result(self) -> LoadRates:
        sizes, times = np.diff(self._marks), np.diff(self._reached_ns)
        rates = np.divide(sizes, times, out=np.full(sizes.shape, np.nan), where=(sizes > 0) & (times > 0))
        known = np.flatnonzero(~np.isnan(rates).all(axis=0))
        sizes, times, rates = sizes[:, known], times[:, known], rates[:, known]
        timed = ~np.isnan(rates)
        return LoadRates(
            cache=self._cache,
            from_bytes=self._edges[known],
            to_bytes=self._edges[known + 1],
            gb_per_s=sizes.sum(axis=0, where=timed) / times.sum(axis=0, where=timed),
            min_gb_per_s=np.fmin.reduce(rates),
            max_gb_per_s=np.fmax.reduce(rates),
            slowest_device=np.nan_to_num(rates, nan=np.inf).argmin(axis=0),
            untimed_devices=len(self._untimed),
        )


def _course(copies: Calls, since_ns: float) -> tuple[Array, Array]:
    """Instants, and the bytes that had arrived by each. Every copy moves at an even rate, beside any others."""
    lasted = np.maximum(copies.copy_ns, 1)
    ends = copies.start_ns + lasted
    # A queued copy begins only when the one before it has ended.
    in_queue = np.cumsum(lasted[copies.queued])
    asked = np.maximum(copies.start_ns[copies.queued], since_ns)
    ends[copies.queued] = in_queue + np.maximum.accumulate(asked - in_queue + lasted[copies.queued])
    instants, changes = np.r_[ends - lasted, ends], np.r_[copies.bytes / lasted, -copies.bytes / lasted]
    order = np.argsort(instants, kind="stable")
    moved = np.r_[0, 0, np.cumsum(np.cumsum(changes[order])[:-1].clip(0) * np.diff(instants[order]))]
    moved *= copies.bytes.sum() / (moved[-1] or 1)
    moved[-1] = copies.bytes.sum()
    return np.maximum.accumulate(np.r_[since_ns, instants[order]]), np.minimum(moved, moved[-1])


def _first_reached(marks: Array, loaded: Array, at_ns: Array) -> Array:
    """A pause that begins at a mark belongs to the slice after it."""
    after = np.searchsorted(loaded, marks * (1 - 1e-12)).clip(1)
    share = (marks - loaded[after - 1]) / (loaded[after] - loaded[after - 1])
    return np.asarray(at_ns[after - 1] + share.clip(0, 1) * (at_ns[after] - at_ns[after - 1]))
