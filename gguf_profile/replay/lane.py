"""The timed loop: one thread's rows, in order."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gguf_profile.ops import Call, Ops, arrivals, joined, rows
from gguf_profile.replay.steps import Step
from gguf_profile.replay.team import NEVER, Halt


class _LastWait(NamedTuple):
    """What a lane must still do for a device, if the number of rows that it ran is `within` this range."""

    within: range
    ops: Ops
    steps: list[Step]


class Lane:
    """Another thread may watch it, and stop it."""

    def __init__(self, ops: Ops, bind: Callable[[Ops], list[Step]], switches_device: bool) -> None:
        self.ops = ops
        self._stop_ns = NEVER
        self.ended = False
        self._steps = bind(ops)
        copies, arrived = arrivals(ops)
        sizes, devices = ops["bytes"][copies], ops["device"][copies]
        self._issued, self._arrived = (
            np.r_[0, np.bincount(at, sizes, len(ops) + 1).astype(np.int64).cumsum()] for at in (copies, arrived)
        )
        self._last_waits = []
        for device in np.unique(devices[arrived > copies]):
            queued = (arrived > copies) & (devices == device)
            calls = [*[Call.SELECT] * switches_device, Call.SYNCHRONIZE]
            wait = joined(*(rows(call, 1, device=device, lane=ops["lane"][0]) for call in calls))
            self._last_waits.append(
                _LastWait(range(copies[queued][0] + 1, arrived[queued].max() + 1), wait, bind(wait))
            )
        self._least_rows = int(copies[0]) + 1 if len(copies) else 0
        self._rows_run = len(ops)
        self._tail: list[Ops] = []
        self._stamps: list[int] = []

    def run(self) -> None:
        """Wherever it stops, it ends by waiting for its copies that are still queued."""
        clock, stamp = time.monotonic_ns, self._stamps.append
        try:
            for call, arguments in self._steps:
                stamp(clock())
                call(*arguments)
                stamp(now := clock())
                if now > self._stop_ns and self.ops_done >= self._least_rows:
                    break
        except Halt:
            self._stamps.pop()
        self._rows_run = self.ops_done
        waits = [wait for wait in self._last_waits if self._rows_run in wait.within]
        self._tail = [wait.ops for wait in waits]
        for call, arguments in (step for wait in waits for step in wait.steps):
            stamp(clock())
            call(*arguments)
            stamp(clock())
        self.ended = True

    def limit(self, stop_ns: int) -> None:
        """After this instant it begins no row, once it has made a copy."""
        self._stop_ns = min(self._stop_ns, stop_ns)

    def stop(self) -> None:
        self._stop_ns = self._least_rows = 0

    @property
    def ops_done(self) -> int:
        return len(self._stamps) // 2

    @property
    def rows_done(self) -> int:
        """`ops_done`, less the last waits, which are not in the table."""
        return min(self.ops_done, self._rows_run)

    @property
    def bytes_done(self) -> int:
        """Those known to have arrived."""
        waited = self._tail and self.ops_done == self._rows_run + sum(map(len, self._tail))
        return int((self._issued if waited else self._arrived)[self.rows_done])

    @property
    def total_bytes(self) -> int:
        return int(self._issued[-1])

    @property
    def meeting(self) -> bool:
        row, begun = divmod(len(self._stamps), 2)
        return bool(begun and row < self._rows_run and self.ops["call"][row] == Call.MEET)

    def stamped(self) -> tuple[Ops, NDArray[np.int64]]:
        """The operations that have ended, and when each began and ended."""
        done = self.ops_done
        stamps = np.array(self._stamps[: 2 * done], np.int64).reshape(done, 2)
        return joined(self.ops[: min(done, self._rows_run)], *self._tail)[:done], stamps
