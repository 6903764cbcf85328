"""Whether a traced program's uploads to different devices ever ran at once."""

import numpy as np

from gguf_profile.analysis.tables.pass_table import PassTable
from gguf_profile.ops import Kind
from gguf_profile.store import Phase


def took_turns(cells: PassTable, devices: list[int], queued: bool) -> tuple[bool, bool]:
    """Whether they never did, and whether one thread is known to have made them all. The first trace decides.

    A copy that was only `queued` may run after its call, so each device's whole span must then stand apart.
    """
    rows, found = np.flatnonzero(np.isin(cells.numbers[0], devices)), [np.empty((0, 4))]
    for ops in cells.stores[0].operations(
        ("kind", "start_ns", "duration_ns", "device_duration_ns", "lane"), 0, Phase.LOAD
    ):
        ends = ops["start_ns"] + np.fmax(ops["duration_ns"], ops["device_duration_ns"])
        columns = np.column_stack([ops["device"], ops["start_ns"], ends, ops["lane"]])
        found.append(columns[(ops["kind"] == Kind.COPY) & np.isin(ops["device"], rows)])
    owner, start, end, lane = np.concatenate(found).T
    if queued:
        spans = [(row, start[owner == row].min(), end[owner == row].max()) for row in np.unique(owner)]
        owner, start, end = np.array(spans).T
    order = np.argsort(start)
    owner, start, end = owner[order], start[order], end[order]
    overlaps = any(
        (start < np.maximum.accumulate(np.where(owner == row, end, -np.inf)))[owner != row].any() for row in rows
    )
    return not overlaps, bool(len(lane) and (lane == lane[0]).all())
