"""Each device's load in an imported trace, whose processes need not have started together."""

from dataclasses import dataclass

import numpy as np

from gguf_profile.analysis.stats import known, medians_by, ratio, whole
from gguf_profile.analysis.tables.pass_table import Cells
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


def traced_devices(cells: Cells) -> list[TracedDevice]:
    began = cells["start_lag_ns"]
    copying = (cells[f"summary/{name}"][:, Kind.COPY] for name in ("count", "bytes", "total_ns"))
    medians = [
        medians_by(cells.device, values, cells.device_count) for values in (began, cells["load_ns"] - began, *copying)
    ]
    rows = np.column_stack([cells.of_devices("pid"), cells.of_devices("ordinal"), *medians]).tolist()
    return [
        TracedDevice(
            device=device,
            pid=whole(pid),
            ordinal=whole(ordinal),
            began_seconds=known(began_ns / 1e9),
            seconds=known(ns / 1e9),
            copies=whole(copies),
            bytes=whole(size),
            copy_seconds=known(copy_ns / 1e9),
            gb_per_s=ratio(known(size), known(ns)),
        )
        for device, (pid, ordinal, began_ns, ns, copies, size, copy_ns) in enumerate(rows)
    ]
