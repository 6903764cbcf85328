"""How much of a worker's time was its own, and not spent waiting for a CPU."""

import numpy as np

from gguf_profile.analysis.tables.pass_table import Array, PassTable

_LEAST_RUNNING = 0.05


def running_share(cells: PassTable) -> Array:
    """By cell: that of its worker's average thread. All of it, where the waits are unknown."""
    pids = np.nan_to_num(cells.of_devices("pid")[cells.device])
    keys = np.column_stack([cells.pass_of, cells.node_of_device[cells.device], pids])
    worker = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
    # A worker that feeds several devices books its waits to the first.
    waits = np.bincount(worker, np.nan_to_num(cells["cpu_wait_ns"] / np.fmax(cells["lane_count"], 1)))
    spans = np.ones(len(waits))
    np.fmax.at(spans, worker, cells["load_ns"])
    return np.asarray(np.maximum(1 - waits / spans, _LEAST_RUNNING)[worker])
