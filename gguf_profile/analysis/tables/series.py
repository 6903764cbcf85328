"""The times of each kind of pass in one run, in the form in which two runs are set side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gguf_profile.analysis.stats import Spread, finite_or_none
from gguf_profile.analysis.tables.cpu_waits import running_share
from gguf_profile.analysis.tables.loads import list_passes, sum_up_loads
from gguf_profile.analysis.tables.pass_table import Array, PassTable
from gguf_profile.ops import Kind

_SAME_RESIDENCY = 0.05


@dataclass(frozen=True)
class Series:
    """One kind of pass. All but the two lists are medians."""

    times: Sequence[float] = ()
    running: Sequence[float] = ()
    """The same times, less what is known of their waits for a CPU."""
    bytes: float | None = None
    file_bytes: float | None = None
    delivered_gb_per_s: float | None = None
    resident_fraction: float | None = None
    cpu_wait_share: float | None = None


def unlike_caches(base: Series, new: Series) -> str | None:
    """Passes that are both called partial may still have read very different amounts from storage."""
    before, after = base.resident_fraction, new.resident_fraction
    if before is None or after is None or abs(before - after) <= _SAME_RESIDENCY:
        return None
    return f"{before:.0%} of the model was cached in one and {after:.0%} in the other"


def list_series(cells: PassTable, per_byte: bool = False) -> dict[str, Series]:
    """The passes behind each of `report`'s loads. `per_byte` gives the slowest worker's seconds per GB, since a
    time limit gives all the same time but not the same bytes."""
    passes, shares, found = list_passes(cells), running_share(cells), {}
    counted = np.isfinite(cells["cpu_wait_ns"]).any()
    for load in sum_up_loads(cells, passes):
        times, running = [], []
        for index in load.passes:
            members = cells.passes[index]
            time = _slowest_process(cells, members, per_byte) if per_byte else passes[index].seconds
            if time and finite_or_none(time):
                times.append(time)
                running.append(_slowest_process(cells, members, per_byte, shares=shares))
        cached = [share for index in load.passes if (share := passes[index].resident_fraction) is not None]
        size, read, rate = map(_median_of, (load.bytes, load.file_bytes, load.delivered_gb_per_s))
        waits = _median([max(0, 1 - own / time) for own, time in zip(running, times, strict=True)]) if counted else None
        found[load.cache] = Series(times, running, size, read, rate, _median(cached), waits)
    return found


def traced_series(cells: PassTable, groups: Sequence[str], per_byte: bool) -> dict[str, Series]:
    """For a trace, or a run that stands beside one: each group's slowest process, and its upload calls alone."""
    found = {}
    for group in groups:
        counted = cells.done & (cells.imported | (cells.group == group))
        repeats = (np.flatnonzero(cells.repeat == repeat) for repeat in np.unique(cells.repeat))
        rounds = [members for members in repeats if counted[members].all()]
        size = _median([cells.copied_bytes[members].sum() for members in rounds])
        read = _median([cells["file_bytes"][members].max() for members in rounds])
        for name, uploads in ((group, False), (f"{group}, in uploads", True)):
            times = [time for members in rounds if (time := _slowest_process(cells, members, per_byte, uploads)) > 0]
            seconds = _median([_slowest_process(cells, members, False, uploads) for members in rounds])
            found[name] = Series(times, times, size, read, size / seconds / 1e9 if size and seconds else None)
    return found


def _median(values: Sequence[float]) -> float | None:
    return finite_or_none(np.median(values)) if values else None


def _median_of(values: Spread | None) -> float | None:
    return values.median if values else None


def _slowest_process(
    cells: PassTable, members: Array, per_byte: bool, uploads: bool = False, shares: Array | None = None
) -> float:
    """Its time, or its `shares` of that, or its time in upload calls. A traced process counts from its own start."""
    device = cells.device[members]
    keys = np.column_stack([cells.node_of_device[device], np.nan_to_num(cells.of_devices("pid")[device])])
    process = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
    begun, ended = np.full((2, process.max() + 1), np.nan)
    np.fmin.at(begun, process, cells["start_lag_ns"][members] if cells.imported else 0)
    np.fmax.at(ended, process, cells["load_ns"][members] * (1 if shares is None else shares[members]))
    ns = np.bincount(process, cells["summary/total_ns"][members, Kind.COPY]) if uploads else ended - begun
    sizes = np.bincount(process, cells.copied_bytes[members]) if per_byte else np.full(len(ns), 1e9)
    return float(np.fmax.reduce(ns[sizes > 0] / sizes[sizes > 0], initial=np.nan))
