"""Whether one run is slower than another, and the gate that rests on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gguf_profile.analysis.differences import Difference, differences
from gguf_profile.analysis.stats import finite_or_none, student_t
from gguf_profile.analysis.tables.loads import Pass, list_passes, sum_up_loads
from gguf_profile.analysis.tables.pass_table import GROUPS, Array, PassTable
from gguf_profile.ops import Kind
from gguf_profile.store import Store

MIN_PASSES = 3
CONFIDENCE = 0.95

Gate = Literal["passed", "tripped", "undecided"]


@dataclass(frozen=True)
class Change:
    """`base` and `new` are geometric means. `change` is new / base - 1, between `low` and `high`."""

    cache: str
    base_n: int
    new_n: int
    base: float | None
    new: float | None
    change: float | None = None
    low: float | None = None
    high: float | None = None
    gate: Gate | None = None


@dataclass(frozen=True)
class Side:
    store: str
    backend: str | None
    gpu_measured: bool | None
    complete: bool
    sample: bool


@dataclass(frozen=True)
class Comparison:
    base: Side
    new: Side
    unit: str
    """ "seconds", or "seconds per GB" where either run is a sample."""
    changes: list[Change]
    differences: list[Difference]
    max_slowdown: float | None
    gate: Gate | None
    reason: str | None


def compare_times(cache: str, base: Sequence[float], new: Sequence[float], limit: float | None) -> Change:
    """Welch's interval on the logarithms, since timing noise multiplies."""
    logs = [np.log(side) for side in (base, new)]
    before, after = (math.exp(side.mean()) if len(side) else None for side in logs)
    change = after / before - 1 if before and after else None
    if change is None or min(len(base), len(new)) < MIN_PASSES:
        # The lone cold pass of a default run is context. It could never decide, so it does not hold the gate up.
        gated = limit is not None and max(len(base), len(new)) > 1
        return Change(cache, len(base), len(new), before, after, change, gate="undecided" if gated else None)
    variances = [max(float(side.var(ddof=1)), 1e-18) / len(side) for side in logs]
    degrees = sum(variances) ** 2 / sum(v**2 / (len(side) - 1) for v, side in zip(variances, logs, strict=True))
    margin = student_t(degrees, (1 + CONFIDENCE) / 2) * math.sqrt(sum(variances))
    low, high = (math.expm1(math.log1p(change) + sign * margin) for sign in (-1, 1))
    gate: Gate | None = None
    if limit is not None:
        gate = "tripped" if low > limit else "passed" if high <= limit else "undecided"
    return Change(cache, len(base), len(new), before, after, change, low, high, gate)


def decide(changes: Sequence[Change], limit: float) -> tuple[Gate, str]:
    def those(gate: Gate) -> str:
        return " and ".join(change.cache for change in changes if change.gate == gate)

    if slower := those("tripped"):
        return ("tripped", f"The {slower} load is more than {limit * 100:g}% slower, beyond what the noise explains.")
    if those("undecided") or not those("passed"):
        return "undecided", (
            f"There are too few {those('undecided') or 'whole'} passes to tell whether the load is more than "
            f"{limit * 100:g}% slower. Run more on both sides, with --repeats and --cold-repeats."
        )
    return "passed", f"The {those('passed')} load is not more than {limit * 100:g}% slower."


def compare_runs(base: Store, new: Store, max_slowdown: float | None = None) -> Comparison:
    sides = [_side(store) for store in (base, new)]
    per_byte = any(side.sample for side in sides)
    both = [PassTable([store]) for store in (base, new)]
    if any(cells.imported for cells in both):
        changes = _beside_a_trace(both, per_byte, max_slowdown)
    else:
        before, after = (_times(cells, per_byte) for cells in both)
        groups = [group for group in GROUPS if group in before | after]
        changes = [compare_times(name, before.get(name, []), after.get(name, []), max_slowdown) for name in groups]
    gate, reason = (None, None) if max_slowdown is None else decide(changes, max_slowdown)
    if gate and len({(side.backend, side.gpu_measured) for side in sides}) > 1:
        gate, reason = ("undecided", "The runs did not use the same back end. Measure both on the same kind of device.")
    unit = "seconds per GB" if per_byte else "seconds"
    # A trace has no configuration, so every key of the other's would differ.
    unlike = [d for d in differences(base, new) if d.area != "configuration" or not any(c.imported for c in both)]
    return Comparison(sides[0], sides[1], unit, changes, unlike, max_slowdown, gate, reason)


def _side(store: Store) -> Side:
    said = store.attributes
    return Side(
        str(store.path), said.get("backend"), said.get("gpu_measured"), said["complete"], bool(said.get("sample"))
    )


def _times(cells: PassTable, per_byte: bool) -> dict[str, list[float]]:
    passes = list_passes(cells)
    return {
        load.cache: [
            time
            for index in load.passes
            if (time := finite_or_none(_pace(cells, passes[index]) if per_byte else passes[index].seconds))
        ]
        for load in sum_up_loads(cells, passes)
    }


def _pace(cells: PassTable, one: Pass) -> float:
    """Seconds per GB of the slowest worker, since a time limit gives all the same time but not the same bytes."""
    members = np.flatnonzero((cells.repeat == one.repeat) & cells.done)
    return _slowest_process(cells, members, per_byte=True)


def _slowest_process(cells: PassTable, members: Array, per_byte: bool, uploads: bool = False) -> float:
    """Its time, or that in upload calls alone. A traced process counts from its own start."""
    device = cells.device[members]
    keys = np.column_stack([cells.node_of_device[device], np.nan_to_num(cells.of_devices("pid")[device])])
    process = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
    begun, ended = np.full((2, process.max() + 1), np.nan)
    np.fmin.at(begun, process, cells["start_lag_ns"][members] if cells.imported else 0)
    np.fmax.at(ended, process, cells["load_ns"][members])
    ns = np.bincount(process, cells["summary/total_ns"][members, Kind.COPY]) if uploads else ended - begun
    sizes = np.bincount(process, cells.copied_bytes[members]) if per_byte else np.full(len(ns), 1e9)
    return float(np.fmax.reduce(ns[sizes > 0] / sizes[sizes > 0], initial=np.nan))


def _beside_a_trace(both: Sequence[PassTable], per_byte: bool, limit: float | None) -> list[Change]:
    """A trace's cache state is unknown, so it stands beside each kind of pass."""

    def times(cells: PassTable, group: str, uploads: bool) -> list[float]:
        counted = cells.done & (cells.imported | (cells.group == group))
        rounds = (np.flatnonzero(cells.repeat == repeat) for repeat in np.unique(cells.repeat))
        found = (_slowest_process(cells, members, per_byte, uploads) for members in rounds if counted[members].all())
        return [time for time in found if time > 0]

    groups = [group for cells in both if not cells.imported for group in cells.groups] or ["traced"]
    return [
        compare_times(
            group + ", in uploads" * uploads, times(both[0], group, uploads), times(both[1], group, uploads), limit
        )
        for group in groups
        for uploads in (False, True)
    ]
