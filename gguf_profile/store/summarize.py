"""What the writer derives from a device's operations, so that a report need not read them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gguf_profile.store.schema import KINDS, SUMMARY_VARIABLES, Phase

Arrays = Mapping[str, NDArray[Any]]


def summarize(ops: Arrays) -> tuple[dict[str, float], Arrays]:
    """Pass variables, and summary variables by kind, of the load phase. An unknown term makes its sum unknown."""
    load = ops["phase"] == Phase.LOAD
    kinds, starts, durations, sizes = (ops[name][load] for name in ("kind", "start_ns", "duration_ns", "bytes"))
    counts = np.bincount(kinds, minlength=len(KINDS))
    summary = {name: np.full(len(KINDS), np.nan) for name in SUMMARY_VARIABLES}
    summary["count"][:] = counts
    summary["bytes"][:] = np.bincount(kinds, sizes, len(KINDS))
    summary["total_ns"][:] = np.bincount(kinds, durations, len(KINDS))
    for kind in np.flatnonzero(counts):
        times = durations[kinds == kind]
        summary["min_ns"][kind], summary["max_ns"][kind] = times.min(), times.max()
        summary["median_ns"][kind] = np.median(times)
    facts = {"op_count": float(len(load))}
    if len(kinds):
        facts["load_ns"] = (starts + durations).max()
        facts["start_lag_ns"] = starts.min()
        facts["lane_count"] = len(np.unique(ops["lane"][load]))
    return facts, summary
