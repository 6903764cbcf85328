"""Sets of a model's bytes, as sorted, disjoint [start, end) rows over its files laid end to end."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from gguf_profile.model import Model
from gguf_profile.ops.table import NONE, Call, Ops, taken

Ranges = NDArray[np.int64]


def file_ranges(model: Model, ops: Ops) -> Ranges:
    """The bytes of the model that these operations need. A read for no one tensor may be for another worker."""
    for_others = np.isin(ops["call"], (Call.READ, Call.STAGE)) & (ops["tensor"] == NONE)
    reading = taken(ops, (ops["file_offset"] != NONE) & (ops["bytes"] > 0) & ~for_others)
    bases = np.array(model.file_starts, np.int64)[reading["file"]]
    # A direct read asks for whole blocks, and the last may reach past the file's end.
    sizes = np.array([file.bytes for file in model.files], np.int64)[reading["file"]]
    ends = np.minimum(reading["file_offset"] + reading["bytes"], sizes)
    return merge_ranges([np.column_stack([bases + reading["file_offset"], bases + ends])])


def overlaps(
    begins: NDArray[np.int64], sizes: NDArray[np.int64], ranges: Ranges
) -> tuple[NDArray[np.intp], NDArray[np.int64], NDArray[np.int64]]:
    """Each stretch that a span shares with the ranges: which span, how far into it the stretch begins, and its size."""
    lows = np.searchsorted(ranges[:, 1], begins, side="right")
    counts = np.searchsorted(ranges[:, 0], begins + sizes) - lows
    overlapping = ranges[np.repeat(lows - counts.cumsum() + counts, counts) + np.arange(counts.sum())]
    spans = np.arange(len(begins)).repeat(counts)
    skipped, ends = np.clip(overlapping.T - begins[spans], 0, sizes[spans])
    return spans, skipped, ends - skipped


def without(ranges: Ranges, others: Ranges) -> Ranges:
    gaps = np.r_[-1, others.ravel(), np.iinfo(np.int64).max].reshape(-1, 2)
    spans, skipped, sizes = overlaps(ranges[:, 0], ranges[:, 1] - ranges[:, 0], gaps)
    return np.column_stack([skipped, skipped + sizes]) + ranges[spans, :1]


def merge_ranges(sets: Iterable[Ranges]) -> Ranges:
    spans = np.concatenate([np.empty((0, 2), np.int64), *sets])
    if not len(spans):
        return spans
    spans = spans[np.argsort(spans[:, 0], kind="stable")]
    reach = np.maximum.accumulate(spans[:, 1])
    gap = spans[1:, 0] > reach[:-1]
    return np.column_stack([spans[np.r_[True, gap], 0], reach[np.r_[gap, True]]])


def range_bytes(ranges: Ranges) -> int:
    return int((ranges[:, 1] - ranges[:, 0]).sum())


def in_files(model: Model, positions: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
    """The file that holds each position, and the offset in it."""
    files = np.searchsorted(model.file_starts, positions, side="right") - 1
    return files, positions - np.array(model.file_starts, np.int64)[files]
