"""A worker's threads: each runs one lane of the table, in order."""

from collections.abc import Sequence

import numpy as np

from gguf_profile.ops.table import KIND_OF_CALL, NONE, Call, Kind, Ops, inserted, joined, rows
from gguf_profile.plan.steps.transfers import cut


def split_among_threads(parts: Ops, chunk: int, block: int, threads: int) -> list[Ops]:
    """Cuts the parts into chunks, and gives each thread a run of them with about as many bytes as the others'."""
    pieces = cut(parts, chunk, block, 1)
    table = rows(Call.COPY, len(pieces.lead), **pieces.copy)
    reach = table["bytes"].cumsum()
    thread = (reach - (table["bytes"] + 1) // 2) * threads // reach[-1]
    return np.split(table, np.flatnonzero(np.diff(thread)) + 1)


def in_lanes(before: Ops, bodies: Sequence[Ops], after: Ops, devices: Sequence[int]) -> Ops:
    """The table, lane by lane. The first lane does what comes `before`, starts the others, and does what is `after`."""
    start = rows(Call.START_THREADS, int(len(bodies) > 1), device=bodies[0]["device"][:1])
    lanes = []
    for lane, ops in enumerate([joined(before, start, bodies[0], after), *bodies[1:]]):
        # What is freed after the last byte is in place is no part of a pass.
        ops = ops[: np.flatnonzero((KIND_OF_CALL != Kind.FREE)[ops["call"]])[-1] + 1]
        if lane or len(devices) > 1:
            ops = selecting(ops, NONE if lane else devices[0])
        ops["lane"] = lane
        lanes.append(ops)
    return joined(*lanes) if len(lanes) > 1 else lanes[0]


def selecting(ops: Ops, current: int) -> Ops:
    """With a switch of device wherever the next row needs one. Each thread has a `current` device of its own."""
    switches = np.flatnonzero(np.diff(ops["device"], prepend=current))
    return inserted(ops, switches, rows(Call.SELECT, len(switches), device=ops["device"][switches]))
