"""Time by runtime function and phase, on the host and on the device."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gguf_profile.analysis.stats import finite_or_none, int_or_none, medians_by
from gguf_profile.analysis.tables.pass_table import Array, PassTable
from gguf_profile.ops import Kind
from gguf_profile.store import KINDS, Phase, Store
from gguf_profile.store.schema import lasted_ns

_SIZELESS = (Kind.FREE, Kind.WAIT, Kind.OTHER)


@dataclass(frozen=True)
class FunctionRow:
    """Sums over all devices. One function has a row for each phase and kind, such as each direction of copy."""

    phase: str
    function: str
    kind: str
    count: int
    bytes: int | None
    host_seconds: float | None
    max_host_seconds: float | None
    device_seconds: float | None
    """Over the `device_count` calls that have a device-side record."""
    device_count: int


def _operations(store: Store, *names: str) -> Iterator[tuple[int, dict[str, Array]]]:
    for repeat in range(store.repeat_count):
        for ops in store.operations(("kind", "bytes", "duration_ns", "device_duration_ns", *names), repeat):
            yield repeat, ops


def function_rows(cells: PassTable) -> list[FunctionRow]:
    """By phase, and within it by time."""
    sums: dict[tuple[int, str, int], Array] = {}
    for store in cells.stores:
        names = store.function_names()
        for _, ops in _operations(store, "phase", "function"):
            sizes, host, device = ops["bytes"], ops["duration_ns"], ops["device_duration_ns"]
            keys = (ops["function"].astype(np.intp) * len(Phase) + ops["phase"]) * len(KINDS) + ops["kind"]
            counts, longest = np.bincount(keys), np.zeros(keys.max(initial=0) + 1)
            np.fmax.at(longest, keys, host)
            timed = ~np.isnan(device)
            totals = [np.bincount(keys, values) for values in (sizes, host, np.where(timed, device, 0), timed)]
            for key in np.flatnonzero(counts).tolist():
                function, phase, kind = np.unravel_index(key, (len(names), len(Phase), len(KINDS)))
                row = sums.setdefault((int(phase), names[function], int(kind)), np.zeros(6))
                row[:5] += [counts[key], *(total[key] for total in totals)]
                row[5] = max(row[5], longest[key])
    order = sorted(sums, key=lambda key: (key[0], -np.nanmax(sums[key][2:4]), key))
    return [_row(*key, *sums[key].tolist()) for key in order]


def _row(phase: int, function: str, kind: int, *sums: float) -> FunctionRow:
    count, size, host_ns, device_ns, device_count, longest_ns = sums
    return FunctionRow(
        phase=Phase(phase).name.lower(),
        function=function,
        kind=KINDS[kind],
        count=int(count),
        bytes=None if kind in _SIZELESS else int_or_none(size),
        host_seconds=finite_or_none(host_ns / 1e9),
        max_host_seconds=None if np.isnan(host_ns) else longest_ns / 1e9,
        device_seconds=device_ns / 1e9 if device_count else None,
        device_count=int(device_count),
    )


def whole_trace_copies(cells: PassTable) -> tuple[Array, Array, Array]:
    """The count, bytes and ns of each device's uploads in every phase; of joined traces, the medians.

    A copy counts with its time on the host or, where the trace has no host side, on the device.
    """
    by_cell = np.zeros((3, len(cells.device)))
    for index, store in enumerate(cells.stores):
        sums = np.zeros((3, store.device_count, store.repeat_count))
        for repeat, ops in _operations(store):
            up = ops["kind"] == Kind.COPY
            for total, values in zip(sums, (up, ops["bytes"], lasted_ns(ops)), strict=True):
                total[:, repeat] += np.bincount(ops["device"][up], values[up], store.device_count)
        own = cells.store == index
        by_cell[:, own] = sums[:, cells.row[own], cells.repeat[own]]
    count, size, ns = (medians_by(cells.device, values, cells.device_count) for values in by_cell)
    return count, size, ns
