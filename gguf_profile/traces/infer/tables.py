"""From a trace's rows to the store's variables, device by device."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gguf_profile.ops import Kind
from gguf_profile.store import Phase
from gguf_profile.traces.infer.join import select
from gguf_profile.traces.trace import BLOCK_ROWS, Columns, Process

_IDLE = {"load_ns": 0.0, "start_lag_ns": 0.0}


@dataclass(frozen=True)
class DeviceTable:
    """One process on one GPU."""

    process: int
    variables: dict[str, Any]
    facts: dict[str, float]
    ops: Columns

    def of_load(self, kind: Kind) -> NDArray[np.bool_]:
        return np.asarray((self.ops["kind"] == kind) & (self.ops["phase"] == Phase.LOAD))


def load_start(ops: Columns) -> int:
    return int(ops["start"][(ops["phase"] == Phase.LOAD).argmax()])


def split(number: int, process: Process, ops: Columns, origin_ns: int) -> Iterator[DeviceTable]:
    """Uses `ops` up. Each column is converted or dropped in turn, so that the table is never held twice."""
    ops.pop("source", None)
    ops["start"] -= origin_ns
    _name_allocations(ops)
    if (ops["gpu"][1:] < ops["gpu"][:-1]).any():
        select(ops, np.argsort(ops["gpu"], kind="stable"))
    counts = np.bincount(ops.pop("gpu"), minlength=len(process.gpus))
    ends = ops["start"] + ops["duration"].clip(min=0)
    if "device_end" in ops:
        # An asynchronous upload is in place only when the device has done with it.
        late = (ops["kind"] == Kind.COPY) & (ops["device_end"] > 0)
        ends[late] = np.maximum(ends[late], ops.pop("device_end")[late] - origin_ns)
        ops["device_duration_ns"] = ops.pop("device_ns")
    bounds = {key: slice(counts[:gpu].sum(), counts[: gpu + 1].sum()) for key, gpu in process.gpus.items()}
    load = ops["phase"] == Phase.LOAD
    facts = {key: {"load_ns": float(ends[rows][load[rows]].max())} for key, rows in bounds.items() if load[rows].any()}
    del ends, load
    ops["start_ns"] = ops.pop("start").astype(float)
    for old, new, dtype in (("duration", "duration_ns", "f8"), ("bytes", "bytes", "f8"), ("thread", "lane", "f4")):
        ops[new] = _known(ops.pop(old), dtype)
    for key in sorted(bounds, key=lambda key: (len(str(key)), str(key))):
        own = {name: column[bounds[key]] for name, column in ops.items()}
        if len(own["kind"]):
            before = own["duration_ns"][own["phase"] == Phase.INIT]
            variables = {
                "host": process.host,
                "pid": process.pid,
                "ordinal": key if isinstance(key, int) else None,
                "name": key if str(key).startswith("Agent") else None,
                "init_ns": np.nansum(before) if np.isfinite(before).any() else None,
            }
            yield DeviceTable(number, variables | process.gpu_facts.get(key, {}), facts.get(key, _IDLE), own)


def _known(column: NDArray[Any], dtype: str) -> NDArray[Any]:
    numbers = column.astype(dtype)
    numbers[column < 0] = np.nan
    return numbers


def _name_allocations(ops: Columns) -> None:
    """Replaces addresses with `allocation`, counted on each GPU, and `device_offset`."""
    holder, addresses, gpu = ops.pop("holder"), ops.pop("destination"), ops["gpu"]
    made = ops["kind"] == Kind.ALLOC
    numbers = ops["allocation"] = np.full(len(holder), np.nan, np.float32)
    for one in np.unique(gpu[made]):
        own = made & (gpu == one)
        numbers[own] = np.arange(own.sum())
    offsets = ops["device_offset"] = np.full(len(holder), np.nan)
    for first in range(0, len(holder), BLOCK_ROWS):
        rows = first + np.flatnonzero((holder[first : first + BLOCK_ROWS] >= 0) & ~made[first : first + BLOCK_ROWS])
        rows = rows[gpu[rows] == gpu[holder[rows]]]
        numbers[rows], offsets[rows] = numbers[holder[rows]], addresses[rows] - addresses[holder[rows]]
