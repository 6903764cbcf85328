"""Which allocation an address lay in at a given moment."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gguf_profile.ops import Kind
from gguf_profile.traces.trace import BLOCK_ROWS, Columns


class Allocations:
    """Freed addresses come back, so the answer is the latest earlier allocation that covers the address.

    This is a segment tree, kept as one sorted array of (node, row) for each level.
    """

    def __init__(self, ops: Columns) -> None:
        rows = np.flatnonzero((ops["kind"] == Kind.ALLOC) & (ops["destination"] != 0) & (ops["bytes"] > 0))
        starts = ops["destination"][rows]
        ends = starts + ops["bytes"][rows].astype(np.uint64)
        self._edges = np.sort(np.r_[starts, ends])
        self._edges = self._edges[np.r_[True, self._edges[1:] != self._edges[:-1]][: len(self._edges)]]
        self._count = len(ops["kind"])
        self._levels = []
        low, high = np.searchsorted(self._edges, starts), np.searchsorted(self._edges, ends)
        del starts, ends
        while (open_ := low < high).any():
            low, high, rows = low[open_], high[open_], rows[open_]
            left, right = low % 2 == 1, high % 2 == 1
            keys = np.r_[-1, low[left] * self._count + rows[left], (high[right] - 1) * self._count + rows[right]]
            keys.sort()
            self._levels.append(keys)
            low, high = (low + 1) // 2, high // 2

    def holding(self, addresses: NDArray[Any]) -> NDArray[np.int32]:
        """For the address of each row, the row of its allocation, or -1."""
        found = np.full(len(addresses), -1, np.int32)
        for first in range(0, len(addresses) if self._levels else 0, BLOCK_ROWS):
            rows = first + np.flatnonzero(addresses[first : first + BLOCK_ROWS])
            nodes = np.searchsorted(self._edges, addresses[rows], "right") - 1
            rows, nodes = rows[nodes >= 0], nodes[nodes >= 0]
            for keys in self._levels:
                base = nodes * self._count
                latest = keys[np.searchsorted(keys, base + rows, "right") - 1] - base
                found[rows] = np.maximum(found[rows], latest)
                nodes //= 2
        return found
