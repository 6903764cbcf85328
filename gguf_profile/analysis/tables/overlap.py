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
    names = ("kind", "phase", "start_ns", "duration_ns", "device_duration_ns", "lane")
    for block, (kinds, phases, starts, host, device, lanes) in cells.stores[0].op_blocks(names, 0):
        row, op = np.nonzero((kinds == Kind.COPY) & (phases == Phase.LOAD))
        ends = starts[row, op] + np.fmax(host[row, op], device[row, op])
        found.append(np.column_stack([block.start + row, starts[row, op], ends, lanes[row, op]]))
    owner, start, end, lane = (copies := np.concatenate(found))[np.isin(copies[:, 0], rows)].T
    if queued:
        spans = [(row, start[owner == row].min(), end[owner == row].max()) for row in np.unique(owner)]
        owner, start, end = np.array(spans).T
    order = np.argsort(start)
    owner, start, end = owner[order], start[order], end[order]
    overlaps = any(
        (start < np.maximum.accumulate(np.where(owner == row, end, -np.inf)))[owner != row].any() for row in rows
    )
    return not overlaps, bool(len(lane) and (lane == lane[0]).all())
