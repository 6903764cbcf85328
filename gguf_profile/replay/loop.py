"""The timed loop."""

import gc
import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gguf_profile.devices import Device
from gguf_profile.errors import ProfileError
from gguf_profile.model import Model
from gguf_profile.plan import Call, Ops, arrivals, joined, rows
from gguf_profile.replay.steps import Loader, Step
from gguf_profile.replay.verify import verify_copies

_SPIN_NS = 2_000_000
_NEVER = 1 << 62


class Timings(NamedTuple):
    """The operations that have ended. Starts count from the pass's common start."""

    ops: Ops
    start_ns: NDArray[np.int64]
    duration_ns: NDArray[np.int64]


class _LastWait(NamedTuple):
    """What a pass must still do for a device, if the number of rows that it ran is `within` this range."""

    within: range
    ops: Ops
    steps: list[Step]


class Replay:
    """One pass over a table of operations. Another thread may watch it, and stop it."""

    def __init__(self, model: Model, ops: Ops, devices: Mapping[int, Device]) -> None:
        self.ops = ops
        self.verified_bytes = 0
        self._loader = Loader(model, devices)
        self._steps = self._loader.bind(ops)
        copies, arrived = arrivals(ops)
        sizes = ops["bytes"][copies]
        self._issued, self._arrived = (
            np.r_[0, np.bincount(at, sizes, len(ops) + 1).astype(np.int64).cumsum()] for at in (copies, arrived)
        )
        self._last_waits = [
            self._last_wait(number, copies[queued], arrived[queued])
            for number in devices
            if (queued := (arrived > copies) & (ops["device"][copies] == number)).any()
        ]
        self._rows_run = len(ops)
        self._tail: list[Ops] = []
        self._stamps: list[int] = []
        self._origin_ns = 0
        self._stop_ns = _NEVER
        next(iter(devices.values())).select()

    def _last_wait(self, number: int, copies: NDArray[np.intp], arrived: NDArray[np.intp]) -> _LastWait:
        calls = [Call.SELECT, Call.SYNCHRONIZE] if len(self._loader.devices) > 1 else [Call.SYNCHRONIZE]
        ops = joined(*(rows(call, 1, device=number) for call in calls))
        return _LastWait(range(copies[0] + 1, arrived.max() + 1), ops, self._loader.bind(ops))

    def run(self, start_ns: int | None = None, limit_ns: int | None = None) -> None:
        """Begin at `start_ns` on `time.monotonic_ns`'s clock, and begin no row after `limit_ns` more.

        Wherever it stops, the pass ends by waiting for the copies that are still queued.
        """
        clock, stamp = time.monotonic_ns, self._stamps.append
        collecting = gc.isenabled()
        gc.disable()
        try:
            self._origin_ns = start_ns = start_ns or clock()
            if limit_ns:
                self._stop_ns = min(self._stop_ns, start_ns + limit_ns)
            # Sleeping alone wakes too late, and spinning alone starves workers that share a core.
            time.sleep(max(0, start_ns - _SPIN_NS - clock()) / 1e9)
            while clock() < start_ns:
                pass
            for call, arguments in self._steps:
                stamp(clock())
                call(*arguments)
                stamp(now := clock())
                if now > self._stop_ns:
                    break
            self._rows_run = self.ops_done
            waits = [wait for wait in self._last_waits if self._rows_run in wait.within]
            self._tail = [wait.ops for wait in waits]
            for call, arguments in (step for wait in waits for step in wait.steps):
                stamp(clock())
                call(*arguments)
                stamp(clock())
        except (OSError, ValueError) as error:
            # hip-python raises ValueError for a status that it does not know.
            raise ProfileError(str(error)) from None
        finally:
            if collecting:
                gc.enable()

    def stop(self) -> None:
        """End the pass after the operation under way."""
        self._stop_ns = 0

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

    def timings(self) -> Timings:
        done = self.ops_done
        begun, ended = np.array(self._stamps[: 2 * done], np.int64).reshape(done, 2).T
        return Timings(
            joined(self.ops[: min(done, self._rows_run)], *self._tail)[:done], begun - self._origin_ns, ended - begun
        )

    def verify(self) -> None:
        """Compare every byte that was copied with the file; raise ProfileError at the first that differs."""
        for size in verify_copies(self._loader, self.ops[: self.rows_done]):
            self.verified_bytes += size

    def release(self) -> None:
        self._loader.release()
