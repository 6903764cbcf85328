"""What the writer derives from a device's operations, so that a report need not read them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gguf_profile.ops import Kind
from gguf_profile.store.schema import KINDS, SUMMARY_VARIABLES, Phase
from gguf_profile.store.shape import copy_shape, pace

Arrays = Mapping[str, NDArray[Any]]


def summarize(ops: Arrays) -> tuple[dict[str, float], Arrays]:
    """Pass variables, and summary variables by kind, of the load phase. An unknown term makes its sum unknown."""
    load = ops["phase"] == Phase.LOAD
    summary = {name: np.full(len(KINDS), np.nan) for name in SUMMARY_VARIABLES}
    summary["count"][:] = np.bincount(ops["kind"][load], minlength=len(KINDS))
    summary["bytes"][:] = summary["total_ns"][:] = summary["device_total_ns"][:] = 0
    for kind in np.flatnonzero(summary["count"]):
        own = load & (ops["kind"] == kind)
        summary["bytes"][kind] = ops["bytes"][own].sum()
        summary["device_total_ns"][kind] = ops["device_duration_ns"][own].sum()
        times = ops["duration_ns"][own]
        summary["min_ns"][kind], summary["max_ns"][kind] = times.min(), times.max()
        summary["total_ns"][kind] = times.sum()
        summary["median_ns"][kind] = np.median(times, overwrite_input=True)
    facts = {"op_count": float(len(load))}
    if load.any():
        facts["load_ns"] = np.max(ops["start_ns"] + ops["duration_ns"], where=load, initial=-np.inf)
        facts["start_lag_ns"] = np.min(ops["start_ns"], where=load, initial=np.inf)
        facts |= _lanes(*(ops[name][load] for name in ("lane", "start_ns", "duration_ns")))
    copies = load & (ops["kind"] == Kind.COPY) & (ops["bytes"] != 0)
    sizes, starts, times = (ops[name][copies] for name in ("bytes", "start_ns", "duration_ns"))
    summary["reached_ns"] = pace(sizes, starts.min(initial=np.inf), starts + times)
    on_device = np.isfinite(summary["device_total_ns"][Kind.COPY])
    return facts | copy_shape(sizes, ops["device_duration_ns"][copies] if on_device else times), summary


def _lanes(lanes: NDArray[Any], starts: NDArray[Any], durations: NDArray[Any]) -> dict[str, float]:
    order = np.argsort(np.nan_to_num(lanes, nan=-1), kind="stable")
    firsts = np.unique(lanes[order], return_index=True)[1]
    firsts.sort()
    spans = np.maximum.reduceat((starts + durations)[order], firsts) - np.minimum.reduceat(starts[order], firsts)
    return {"lane_count": len(firsts), "thread_ns": spans.sum()}
