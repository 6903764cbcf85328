"""Tells a process's load from what came before and after it. No trace marks it; docs/traces.md states these rules."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gguf_profile.ops import Kind
from gguf_profile.store import Phase
from gguf_profile.traces.functions import LAUNCH, only_queues
from gguf_profile.traces.trace import Columns

PLAIN_UPLOADS = 16
"""A burst of this many uploads shows a loader that runs no kernels."""
PLAIN_SHARE, CONVERTING_SHARE = 0.1, 0.001
"""The share of the heaviest burst from which another counts, for that loader and for one that converts each tensor."""
MOST_KERNELS = 32
INPUT_SHARE = 0.02
PEERS = 64
LAZY_NS, LAZY_NS_PER_BYTE = 5e6, 0.1


def mark_phases(ops: Columns, names: Sequence[str]) -> list[float]:
    """Adds `phase` to a table that holds an upload. `names` is indexed by `function`.

    Returns the seconds of each allocation that was taken for lazy initialisation.
    """
    kind = ops["kind"]
    phase = ops["phase"] = np.full(len(kind), Phase.INIT, np.uint8)
    launches = np.flatnonzero(kind == LAUNCH).astype(np.int32)
    first, last = _uploads_of_load(ops, launches)
    first, last = _with_allocations(ops, first, last), _with_waits(ops, last, names)
    phase[first : last + 1], phase[last + 1 :] = Phase.LOAD, Phase.AFTER
    lazy = _lazy_allocations(ops)
    lazy = lazy[lazy <= last]
    phase[lazy] = Phase.INIT
    if first in lazy:
        rest = phase[first:] == Phase.LOAD
        phase[first : first + int((rest & (kind[first:] != Kind.OTHER)).argmax())] = Phase.INIT
    kind[launches] = Kind.OTHER
    return [ns / 1e9 for ns in ops["duration"][lazy].tolist()]


def _uploads_of_load(ops: Columns, launches: NDArray[Any]) -> tuple[int, int]:
    """The rows of its first and last upload. A burst is a run of uploads with no kernel launch among them."""
    rows = np.flatnonzero(ops["kind"] == Kind.COPY).astype(np.int32)
    weights = ops["bytes"][rows]
    if weights.min() < 0:
        weights = ops["device_ns"][rows] if "device_ns" in ops else ops["duration"][rows]
        weights = np.nan_to_num(weights).clip(min=1)
    kernels_before = np.searchsorted(launches, rows)
    starts = np.r_[0, np.flatnonzero(kernels_before[1:] != kernels_before[:-1]) + 1]
    ends, kernels_before = np.r_[starts[1:], len(rows)], kernels_before[starts]
    sums = np.add.reduceat(weights, starts, dtype=float)
    heaviest = sums.argmax()
    share = PLAIN_SHARE if ends[heaviest] - starts[heaviest] >= PLAIN_UPLOADS else CONVERTING_SHARE
    heavy = np.flatnonzero(sums >= share * sums[heaviest])
    cluster = np.r_[0, (np.diff(kernels_before[heavy]) > MOST_KERNELS).cumsum()]
    bursts = heavy[cluster == np.bincount(cluster, sums[heavy]).argmax()]
    first, end = starts[bursts[0]], ends[bursts[-1]]
    # The first inputs are uploaded before the first kernel, but after the pinned buffer for them was made.
    pins = np.flatnonzero(ops["kind"][: rows[end - 1]] == Kind.PIN)
    if len(pins) and len(launches) and launches[-1] > rows[end - 1]:
        inputs = max(int(np.searchsorted(rows, pins[-1])), starts[bursts[-1]])
        if (
            inputs > first
            and rows[inputs - 1] < pins[-1]
            and weights[inputs:end].sum() <= INPUT_SHARE * sums[bursts].sum()
        ):
            end = inputs
    return int(rows[first]), int(rows[end - 1])


def _with_allocations(ops: Columns, first: int, last: int) -> int:
    """The load begins with the first allocation that it fills, or with those that lead up to its first upload."""
    kind = ops["kind"]
    other_work = np.flatnonzero(np.isin(kind[:first], (LAUNCH, Kind.COPY, Kind.COPY_BACK)))
    floor = int(other_work[-1]) + 1 if len(other_work) else 0
    holders = ops["holder"][first : last + 1][kind[first : last + 1] == Kind.COPY]
    if holders.max() >= 0:
        return int(holders[holders >= floor].min(initial=first))
    leading = np.flatnonzero(kind[floor:first] == Kind.ALLOC)
    return floor + int(leading[0]) if len(leading) else first


def _with_waits(ops: Columns, last: int, names: Sequence[str]) -> int:
    """An asynchronous upload ends with the waits that follow it, unless the device side shows that it had ended."""
    if not only_queues(names[ops["function"][last]]):
        return last
    after = slice(last + 1, None)
    own = (ops["thread"][after] == ops["thread"][last]) & (ops["kind"][after] != Kind.OTHER)
    arrived = ops["device_end"][last] if "device_end" in ops else 0
    for row in last + 1 + np.flatnonzero(own)[:64]:
        if ops["kind"][row] != Kind.WAIT or 0 < arrived < ops["start"][row]:
            break
        last = int(row)
    return last


def _lazy_allocations(ops: Columns) -> NDArray[Any]:
    """Each GPU's first allocation, where it took far longer than its size explains: the runtime was starting."""
    rows = np.flatnonzero(ops["kind"] == Kind.ALLOC)
    firsts = rows[np.unique(ops["gpu"][rows], return_index=True)[1]]
    lazy = []
    for row in firsts.tolist():
        if ops["bytes"][row] >= 0:
            expected = LAZY_NS_PER_BYTE * ops["bytes"][row]
        else:
            others = ops["duration"][rows[(ops["gpu"][rows] == ops["gpu"][row]) & (rows != row)]]
            expected = 20 * np.median(others) if len(others) else np.inf
        lazy += [row] if ops["duration"][row] > LAZY_NS + expected else []
    return np.array(lazy, np.int64)


def slow_first_upload(ops: Columns) -> float | None:
    """From a device's stored variables: the seconds of its first upload, if that took far longer than any peer."""
    uploads = np.flatnonzero(ops["kind"] == Kind.COPY)[:PEERS]
    if len(uploads) < 4 or ops["phase"][uploads[0]] != Phase.LOAD:
        return None
    sizes, times = ops["bytes"][uploads], ops["duration_ns"][uploads]
    expected = (times[1:] * np.maximum(sizes[0] / sizes[1:].clip(min=1), 1)).min()
    return float(times[0] / 1e9) if times[0] > LAZY_NS + 10 * max(expected, times[1:].max()) else None
