"""Parallel lanes, each of which reads a chunk into one slot of its ring while its other slot is copied from.

Workers that need the same bytes make a team. Lane N of each has the same ring, with two slots for every worker. In
each round every worker reads one chunk, they meet, and each copies all of those chunks to its own device.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gguf_profile.ops.table import Call, Ops, joined, rows
from gguf_profile.plan.steps.transfers import STAGING, Integers, cut
from gguf_profile.units import KIB, MIB

HUGE_PAGE_BYTES = 2 * MIB
_SLOTS = 2
_LARGEST_GAP = 4 * KIB
_FILE_SHIFT = 48


class Shape(NamedTuple):
    """`chunk` is a multiple of `block`. This worker is number `rank` of the `team` that shares the reading."""

    chunk: int
    block: int
    lanes: int
    rank: int = 0
    team: int = 1

    @property
    def lane_bytes(self) -> int:
        """One worker's slots in one lane's ring."""
        return _SLOTS * self.chunk + -_SLOTS * self.chunk % HUGE_PAGE_BYTES


def pipeline(parts: Ops, shape: Shape, read: Call, copy: Call) -> list[Ops]:
    """Each lane's rows. `parts` has a copy's row for each whole part. An asynchronous `copy` pins the ring."""
    pieces = cut(parts, shape.chunk, shape.chunk, 5)
    copies = rows(copy, len(pieces.lead), **pieces.copy)
    copies = copies[np.lexsort([copies["file_offset"], copies["file"]])]
    reads, read_of = _reads(copies, shape, read)

    turn, reader = np.divmod(np.arange(len(reads)), shape.team)
    rounds, reads["lane"] = np.divmod(turn, shape.lanes)
    slot = reader * shape.lane_bytes + rounds % _SLOTS * shape.chunk
    copies["lane"] = reads["lane"][read_of]
    reads["buffer_offset"] = slot + reads["file_offset"] % shape.chunk
    copies["buffer_offset"] = slot[read_of] + copies["file_offset"] % shape.chunk

    # Each entry is rows, their rounds, and their place in a round.
    own = reader == shape.rank
    steps = [(reads[own], rounds[own], 0), (copies, rounds[read_of], 3)]
    if copy == Call.COPY_ASYNC:
        turns, devices = np.unique(np.stack([turn[read_of], copies["device"]]), axis=1)
        marks = {"device": devices, "lane": turns % shape.lanes}
        # A slot is read into again after the next round's meeting, so every copy from it must have ended by then.
        steps += [(rows(Call.RECORD_EVENT, len(turns), **marks), turns // shape.lanes, 3)]
        steps += [(rows(Call.WAIT_EVENT, len(turns), **marks), turns // shape.lanes + 1, 1)]
    if shape.team > 1:
        firsts = reads[reader == 0]
        steps += [(rows(Call.MEET, len(firsts), device=firsts["device"], lane=firsts["lane"]), rounds[reader == 0], 2)]
    table = joined(*(ops for ops, _, _ in steps))
    when = np.concatenate([4 * at + place for _, at, place in steps])
    table = table[np.lexsort([table["device"], when, table["lane"]])]
    table["buffer"] = STAGING
    bodies = np.split(table, np.flatnonzero(np.diff(table["lane"])) + 1)
    return [joined(_setup(body, shape, copy == Call.COPY_ASYNC), body) for body in bodies]


def _reads(copies: Ops, shape: Shape, call: Call) -> tuple[Ops, Integers]:
    """One read serves all the copies that lie close together in a chunk of a file. Also gives each copy's read."""
    begins = (copies["file"].astype(np.int64) << _FILE_SHIFT) + copies["file_offset"]
    reach = np.maximum.accumulate(begins + copies["bytes"])
    apart = begins[1:] > reach[:-1] + max(shape.block, _LARGEST_GAP)
    new = np.r_[True, apart | (np.diff(copies["file_offset"] // shape.chunk) != 0)]
    firsts = copies[new]
    begin = firsts["file_offset"]
    end = begin + reach[np.r_[new[1:], True]] - begins[new]
    begin, end = begin - begin % shape.block, end + -end % shape.block
    reads = rows(call, len(firsts), device=firsts["device"], file=firsts["file"], file_offset=begin, bytes=end - begin)
    return reads, new.cumsum() - 1


def _setup(body: Ops, shape: Shape, pinned: bool) -> Ops:
    devices = np.unique(body["device"])
    ring: dict[str, ArrayLike] = {"device": devices[0], "buffer": STAGING}
    setup = [rows(Call.MAP_RING, 1, bytes=shape.lane_bytes, **ring)]
    if pinned:
        # Pinning faults pages in, and would put a slower worker's slots on this one's NUMA node.
        setup += [rows(Call.MEET, int(shape.team > 1), **ring)]
        setup += [rows(Call.REGISTER, 1, bytes=shape.team * shape.lane_bytes, **ring)]
        setup += [rows(Call.CREATE_EVENT, len(devices), device=devices, buffer=STAGING)]
    return joined(*setup)
