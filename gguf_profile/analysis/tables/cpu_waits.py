"""How much of a worker's time was its own, and not spent waiting for a CPU."""

import numpy as np

from gguf_profile.analysis.tables.pass_table import Array, PassTable

_LEAST_RUNNING = 0.05


def running_share(cells: PassTable) -> Array:
    """By cell: that of its worker's average thread. All of it, where the waits are unknown."""
    worker = cells.process_of
    # A worker that feeds several devices books its waits to the first.
    waits = np.bincount(worker, np.nan_to_num(cells["cpu_wait_ns"] / np.fmax(cells["lane_count"], 1)))
    spans = np.nan_to_num(cells.last_end_ns(worker), nan=1)
    return np.asarray(np.maximum(1 - waits / spans, _LEAST_RUNNING)[worker])
