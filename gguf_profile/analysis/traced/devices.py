"""Each device's load in an imported trace, whose processes need not have started together."""

from dataclasses import dataclass

import numpy as np

from gguf_profile.analysis.stats import finite_or_none, int_or_none, medians_by, ratio
from gguf_profile.analysis.tables.pass_table import PassTable
from gguf_profile.ops import Kind


@dataclass(frozen=True)
class TracedDevice:
    """The load phase alone. Of joined traces, the medians."""

    device: int
    pid: int | None
    ordinal: int | None
    began_seconds: float | None
    """After the first device began."""
    seconds: float | None
    """From its first operation to its last."""
    copies: int | None
    bytes: int | None
    copy_seconds: float | None
    """On the host."""
    gb_per_s: float | None
    """`bytes` over `seconds`."""


def traced_devices(cells: PassTable) -> list[TracedDevice]:
    began = cells["start_lag_ns"]
    copying = (cells[f"summary/{name}"][:, Kind.COPY] for name in ("count", "bytes", "total_ns"))
    medians = [
        medians_by(cells.device, values, cells.device_count) for values in (began, cells["load_ns"] - began, *copying)
    ]
    rows = np.column_stack([cells.of_devices("pid"), cells.of_devices("ordinal"), *medians]).tolist()
    return [
        TracedDevice(
            device=device,
            pid=int_or_none(pid),
            ordinal=int_or_none(ordinal),
            began_seconds=finite_or_none(began_ns / 1e9),
            seconds=finite_or_none(ns / 1e9),
            copies=int_or_none(copies),
            bytes=int_or_none(size),
            copy_seconds=finite_or_none(copy_ns / 1e9),
            gb_per_s=ratio(finite_or_none(size), finite_or_none(ns)),
        )
        for device, (pid, ordinal, began_ns, ns, copies, size, copy_ns) in enumerate(rows)
    ]
