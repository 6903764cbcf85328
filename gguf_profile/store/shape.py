"""The shape of one device's copies in one pass: their fit, their stalls and their pace."""

import numpy as np
from numpy.typing import NDArray

from gguf_profile.store.schema import PARTS

Doubles = NDArray[np.float64]

STALL_FACTOR, STALL_NS = 10, 20e6
"""A copy has stalled if it took this many times as long as is usual for its size, and this much longer."""
_MIN_SIZE_SPAN = 8


def copy_shape(sizes: Doubles, times: Doubles) -> dict[str, float]:
    """Pass variables. Copies are classed by powers of two, and each class speaks through its medians."""
    if not len(sizes) or not (sizes > 0).all() or not (times > 0).all():
        return {}
    classes = np.frexp(sizes)[1].astype(np.int8)
    members = [classes == one for one in np.flatnonzero(np.bincount(classes))]
    size, time = (np.array([_middle(values[mask]) for mask in members]) for values in (sizes, times))
    latency, per_byte = _fit(size, time)

    # A copy that is alone in its class is held against the pace of all.
    usual = np.maximum(time.min(), sizes * _middle(times / sizes))
    for mask, typical in zip(members, time, strict=True):
        if np.count_nonzero(mask) > 1:
            usual[mask] = typical
    excess = np.where((times > STALL_FACTOR * usual) & (times - usual > STALL_NS), times - usual, 0)
    return {
        "copy_latency_ns": latency,
        "copy_gb_per_s": 1 / per_byte,
        "stall_count": float(np.count_nonzero(excess)),
        "stall_ns": float(excess.sum()),
    }


def _middle(values: Doubles) -> float:
    """The lower median, so that of two values a stall is not the one."""
    return float(np.partition(values, (len(values) - 1) // 2)[(len(values) - 1) // 2])


def _fit(size: Doubles, time: Doubles) -> tuple[float, float]:
    """time = latency + size × per_byte, by least relative error. Unknown where the sizes are too alike."""
    if size[-1] < _MIN_SIZE_SPAN * size[0]:
        return np.nan, np.nan
    (latency, largest), *_ = np.linalg.lstsq(np.column_stack([1 / time, size / size[-1] / time]), np.ones(len(time)))
    # Where size explains little of even the largest copies' time, the rate is mere noise.
    if largest < 0.2 * time[-1]:
        return _middle(time), np.nan
    return (float(latency), float(largest / size[-1])) if latency > 0 else (np.nan, float(time[-1] / size[-1]))


def pace(sizes: Doubles, begun: float, ends: Doubles) -> Doubles:
    """When each further part of the bytes had been copied, taking the rate as even within a copy."""
    if not len(sizes) or not sizes.sum() > 0 or np.isnan(ends).any():
        return np.full(PARTS, np.nan)
    order = np.argsort(ends, kind="stable")
    done = np.r_[0, sizes[order].cumsum()]
    return np.asarray(np.interp(done[-1] * np.arange(1, PARTS + 1) / PARTS, done, np.r_[begun, ends[order]]))
