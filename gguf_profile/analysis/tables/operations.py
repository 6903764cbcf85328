"""Time by kind of operation, over all devices and the passes that they finished."""

import itertools
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from dask.delayed import delayed

from gguf_profile.analysis.stats import finite_or_none, int_or_none, ratio
from gguf_profile.analysis.tables.pass_table import Array, PassTable
from gguf_profile.store import KINDS, Phase, Store

EXACT_UP_TO = 2_000_000
"""With more operations than this, medians are taken of durations rounded to 11 bits: within 0.05%."""
_DROPPED_BITS = 42
_MAX_THREADS = 8
_FOLD_EVERY = 16

Tally = tuple[Array, Array]
"""Distinct durations in order, and how often each occurs."""
Tallies = dict[tuple[str, int], Tally]


@dataclass(frozen=True)
class OperationRow:
    """`kind` "between" is the rest of the devices' load time. The shares of one `cache` sum to 1."""

    cache: str
    kind: str
    count: int | None = None
    bytes: int | None = None
    min_seconds: float | None = None
    median_seconds: float | None = None
    mean_seconds: float | None = None
    max_seconds: float | None = None
    total_seconds: float | None = None
    share: float | None = None


class _Block(NamedTuple):
    """The devices of one chunk of a store that count for a group."""

    store: Store
    group: str
    repeat: int
    devices: Array


def operation_rows(cells: PassTable) -> list[OperationRow]:
    tallies = _tally_all(cells)
    rows = []
    for group in cells.groups:
        mask = cells.of_group(group)
        counts, sizes, totals = (cells[f"summary/{name}"][mask] for name in ("count", "bytes", "total_ns"))
        elapsed = _thread_ns(cells, mask) / 1e9
        for kind in sorted(np.flatnonzero(counts.sum(axis=0)).tolist(), key=lambda kind: -totals[:, kind].sum()):
            used = counts[:, kind] > 0
            count, total = int(counts[:, kind].sum()), finite_or_none(totals[:, kind].sum() / 1e9)
            rows.append(
                OperationRow(
                    group,
                    KINDS[kind],
                    count,
                    int_or_none(sizes[:, kind].sum()),
                    min_seconds=finite_or_none(cells["summary/min_ns"][mask, kind][used].min() / 1e9),
                    median_seconds=None if total is None else _median(tallies[group, kind]) / 1e9,
                    mean_seconds=ratio(total, count),
                    max_seconds=finite_or_none(cells["summary/max_ns"][mask, kind][used].max() / 1e9),
                    total_seconds=total,
                    share=ratio(total, elapsed),
                )
            )
        between = finite_or_none(elapsed - totals.sum() / 1e9)
        rows.append(OperationRow(group, "between", total_seconds=between, share=ratio(between, elapsed)))
    return rows


def _thread_ns(cells: PassTable, mask: Array) -> float:
    """The time to account for: that of every lane, from the common start to the end of its worker's load."""
    spans = np.nan_to_num(cells["load_ns"][mask] * cells["lane_count"][mask])
    if not cells.serial:
        return float(spans.sum())
    threads = np.zeros(len(cells.device))
    np.maximum.at(threads, cells.process_of[mask], spans)
    return float(threads.sum())


def folded(rows: Sequence[OperationRow]) -> list[OperationRow]:
    """With the kinds that took least time summed into one row, where that saves lines."""
    kept = []
    for group, members in itertools.groupby(rows, lambda row: row.cache):
        *kinds, between = members
        others = [row for row in kinds if row.kind not in ("alloc", "copy") and row.share is not None]
        small = [row for rank, row in enumerate(others) if rank > 1 or (row.share or 0) < 0.05]
        kept += [row for row in kinds if len(small) < 2 or row not in small]
        if len(small) > 1:
            name = "+".join(sorted(row.kind for row in small)) if len(small) < 3 else f"{len(small)} more"
            total, share = (sum(getattr(row, field) for row in small) for field in ("total_seconds", "share"))
            kept.append(OperationRow(group, name, total_seconds=total, share=share))
        kept.append(between)
    return kept


def _tally_all(cells: PassTable) -> Tallies:
    """A median cannot be had from the stored summaries, so this reads the operations, a chunk at a time."""
    blocks = []
    for index, store in enumerate(cells.stores):
        size = store.devices_per_chunk
        for group in cells.groups:
            counted = np.zeros((store.device_count, store.repeat_count), bool)
            mask = cells.of_group(group) & (cells.store == index)
            counted[cells.row[mask], cells.repeat[mask]] = True
            for first in range(0, store.device_count, size):
                devices = slice(first, first + size)
                for repeat in np.flatnonzero(counted[devices].any(axis=0)).tolist():
                    in_chunk = np.arange(store.device_count) // size == first // size
                    blocks.append(_Block(store, group, repeat, counted[:, repeat] & in_chunk))
    exact = bool(cells["op_count"][cells.done].sum() <= EXACT_UP_TO)
    threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
    shares = [delayed(_tally)(delayed(blocks[i::threads], traverse=False), exact) for i in range(threads)]
    merged: Tallies = delayed(_merge)(shares).compute(scheduler="threads", num_workers=threads)
    return merged


def _tally(blocks: Sequence[_Block], exact: bool) -> Tallies:
    parts: list[Tallies] = []
    read = (
        (group, ops)
        for store, group, repeat, devices in blocks
        for ops in store.operations(("duration_ns", "kind"), repeat, Phase.LOAD, devices)
    )
    for group, ops in read:
        durations, kinds = ops["duration_ns"], ops["kind"]
        if not exact:
            bits = durations.view(np.int64)
            bits += 1 << (_DROPPED_BITS - 1)
            bits &= -1 << _DROPPED_BITS
            durations = durations.astype(np.float32)
        present = [kind for kind in range(1, int(kinds.max(initial=0)) + 1) if (kinds == kind).any()]
        parts.append({(group, kind): np.unique(durations[kinds == kind], return_counts=True) for kind in present})
        if len(parts) > _FOLD_EVERY:
            parts = [_merge(parts)]
    return _merge(parts)


def _merge(parts: Sequence[Tallies]) -> Tallies:
    collected = defaultdict(list)
    for part in parts:
        for key, tally in part.items():
            collected[key].append(tally)
    merged = {}
    for key, tallies in collected.items():
        values, counts = map(np.concatenate, zip(*tallies, strict=True))
        distinct, index = np.unique(values, return_inverse=True)
        merged[key] = (distinct, np.bincount(index, counts))
    return merged


def _median(tally: Tally) -> float:
    values, reach = tally[0], tally[1].cumsum()
    middle = np.searchsorted(reach, [(reach[-1] - 1) // 2, reach[-1] // 2], side="right")
    return float(values[middle].mean(dtype=float))
