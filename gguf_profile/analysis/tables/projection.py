"""How long the whole load would take, where a run loaded only a sample."""

import numpy as np

from gguf_profile.analysis.stats import finite_or_none
from gguf_profile.analysis.tables.loads import Load
from gguf_profile.analysis.tables.pass_table import Array, PassTable
from gguf_profile.ops import Kind
from gguf_profile.replay.projection import only_populated
from gguf_profile.units import KIB

_LEAST_SAMPLE_BYTES = 256 * KIB
"""The time of fewer is the fixed cost of a call, and says nothing of a rate."""


def projected_seconds(cells: PassTable, load: Load) -> float | None:
    """That of the slowest device. None where the passes were whole, or say too little.

    Each worker has projected its own passes: what a load pays once counts once, and the rest grows with the bytes.
    """
    in_group = cells.of_group(load.cache)
    if not np.isfinite(cells["projected_ns"][in_group]).any():
        return None
    copied = np.bincount(cells.process_of, np.nan_to_num(cells.copied_bytes))[cells.process_of]
    too_little = (copied < _LEAST_SAMPLE_BYTES) & np.isfinite(cells["projected_ns"]) & ~_only_populated(cells)
    if too_little[in_group].any():
        return None
    copying_ns = _left_out_copies_ns(cells)
    # From storage, the populating is most of a load. From the cache, the copies are.
    if "warm" in load.cache and np.isnan(copying_ns[in_group]).any():
        return None
    whole_ns = np.fmax(cells["projected_ns"] + np.nan_to_num(copying_ns), cells["load_ns"])
    return finite_or_none(np.nanmax(cells.by_device(whole_ns, load.cache)) / 1e9)


def _left_out_copies_ns(cells: PassTable) -> Array:
    """By cell. A pass that only populated the mapping timed no copies, so they take the other passes' rate."""
    cut = _only_populated(cells)
    cut &= np.isfinite(cells["projected_ns"])
    telling = cells.done & (cells.copied_bytes > 0) & ~cut
    ns_per_byte = cells.copy_ns[telling].sum() / cells.copied_bytes[telling].sum() if telling.any() else np.nan
    whole_bytes = cells.of_devices("whole_bytes")
    if cells.serial:
        whole_bytes = np.bincount(cells.node_of_device, whole_bytes)[cells.node_of_device]
    return np.where(cut, whole_bytes[cells.device] * ns_per_byte, 0)


def _only_populated(cells: PassTable) -> Array:
    map_ns = cells["summary/total_ns"][:, Kind.MAP]
    return only_populated(cells.copied_bytes, cells["lane_count"], map_ns, cells["load_ns"])
