"""One pass: its lanes, their common start, and what they measured."""

import gc
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gguf_profile.devices import Device
from gguf_profile.errors import ProfileError
from gguf_profile.model import Model
from gguf_profile.ops import Call, Ops, joined
from gguf_profile.replay.holdings import Holdings
from gguf_profile.replay.lane import Lane
from gguf_profile.replay.steps import Binder
from gguf_profile.replay.team import Team
from gguf_profile.replay.verify import verify_copies
from gguf_profile.system.run_queue import cpu_wait_ns

_SPIN_NS = 2_000_000


class Timings(NamedTuple):
    """The operations that have ended, in the order that they began. Starts count from the pass's common start."""

    ops: Ops
    start_ns: NDArray[np.int64]
    duration_ns: NDArray[np.int64]
    device_duration_ns: NDArray[np.float64]
    """NaN where it is unknown."""


class Replay:
    """One pass over a table of operations. Another thread may watch it, and stop it.

    The thread that calls `run` is the first lane. A table with meetings needs a `team`.
    """

    def __init__(self, model: Model, ops: Ops, devices: Mapping[int, Device], team: Team | None = None) -> None:
        # A time limit shortens rows in place.
        self.ops = ops = joined(ops)
        self.verified_bytes = 0
        self._team = team
        self._holdings = Holdings(model, devices)
        tables = np.split(ops, np.flatnonzero(np.diff(ops["lane"])) + 1)
        self._binders = [Binder(self._holdings, table, team, self._start_threads) for table in tables]
        self._lanes = [Lane(t, binder.bind, len(devices) > 1) for t, binder in zip(tables, self._binders, strict=True)]
        self._threads: list[threading.Thread] = []
        self._errors: list[Exception] = []
        self._on_device: list[dict[int, list[float]]] = [{} for _ in tables]
        self._cpu_waits_ns: list[float] = []
        self._origin_ns = 0
        next(iter(devices.values())).select()

    def pace(self, cache: str) -> None:
        """Let a limit end an operation part of the way. `cache` is the page cache's label.

        A team's workers copy what the others have read, so their limit waits for the next meeting.
        """
        if not self._team:
            direct = bool((self.ops["call"] == Call.OPEN_DIRECT).any())
            for lane in self._lanes:
                lane.pace("cold" if direct else cache)

    def run(self, start_ns: int | None = None, limit_ns: int | None = None) -> None:
        """Begin at `start_ns` on `time.monotonic_ns`'s clock, and stop after `limit_ns` more and a first copy."""
        clock, collecting = time.monotonic_ns, gc.isenabled()
        gc.disable()
        try:
            self._origin_ns = start_ns = start_ns or clock()
            if limit_ns:
                # A worker that stopped by itself would leave the rest of its team waiting.
                for stopping in [self._team] if self._team else self._lanes:
                    stopping.limit(start_ns + limit_ns)
            # Sleeping alone wakes too late, and spinning alone starves workers that share a core.
            time.sleep(max(0, start_ns - _SPIN_NS - clock()) / 1e9)
            waited_ns = cpu_wait_ns()
            while clock() < start_ns:
                pass
            self._run_lane(self._lanes[0], waited_ns)
        except BaseException:
            self.stop()
            raise
        finally:
            for thread in self._threads:
                thread.join()
            if collecting:
                gc.enable()
        for error in self._errors[:1]:
            # hip-python raises ValueError for a status that it does not know.
            raise ProfileError(str(error)) if isinstance(error, OSError | ValueError) else error

    def _start_threads(self) -> None:
        for lane in self._lanes[1:]:
            thread = threading.Thread(target=self._run_lane, args=(lane,), name="gguf-profile-lane", daemon=True)
            try:
                thread.start()
            except RuntimeError:
                raise ProfileError("it cannot start another thread. Lower --threads, or raise `ulimit -u`") from None
            self._threads.append(thread)

    def _run_lane(self, lane: Lane, waited_before_ns: float = 0) -> None:
        try:
            lane.run()
            self._cpu_waits_ns.append(cpu_wait_ns() - waited_before_ns)
        except Exception as error:
            self._errors.append(error)
            self.stop()

    def stop(self) -> None:
        """End the pass after the operations under way."""
        for lane in self._lanes:
            lane.stop()
        if self._team:
            self._team.stop()

    @property
    def ops_done(self) -> int:
        return sum(lane.ops_done for lane in self._lanes)

    @property
    def rows_done(self) -> int:
        return sum(lane.rows_done for lane in self._lanes)

    @property
    def all_done(self) -> bool:
        return self.rows_done == len(self.ops) and not any(lane.cut_short for lane in self._lanes)

    @property
    def bytes_done(self) -> int:
        return sum(lane.bytes_done for lane in self._lanes)

    @property
    def total_bytes(self) -> int:
        return sum(lane.total_bytes for lane in self._lanes)

    @property
    def cpu_wait_ns(self) -> float:
        """How long the lanes that have ended were ready to run and had no CPU, in all."""
        return sum(self._cpu_waits_ns)

    @property
    def held_up(self) -> bool:
        """Whether it waits for other workers alone, so that a stall is theirs."""
        running = [lane.meeting for lane in self._lanes if not lane.ended]
        return bool(running) and all(running)

    @property
    def thread_ids(self) -> list[int | None]:
        return [thread.native_id for thread in self._threads]

    def done(self) -> NDArray[np.bool]:
        """Which rows of the table have run."""
        return np.concatenate([np.arange(len(lane.ops)) < lane.rows_done for lane in self._lanes])

    def read_stopwatches(self) -> None:
        """Once a pass has ended with no failure."""
        self._on_device = [binder.device_durations_ns() for binder in self._binders]

    def timings(self) -> Timings:
        tables, stamps = zip(*(lane.stamped() for lane in self._lanes), strict=True)
        on_device = [np.full(len(table), np.nan) for table in tables]
        for table, column, by_device in zip(tables, on_device, self._on_device, strict=True):
            for number, durations in by_device.items():
                column[(table["call"] == Call.COPY_ASYNC) & (table["device"] == number)] = durations
        begun, ended = np.concatenate(stamps).T
        order = np.argsort(begun, kind="stable") if len(tables) > 1 else slice(None)
        starts, durations_ns = begun - self._origin_ns, ended - begun
        return Timings(joined(*tables)[order], starts[order], durations_ns[order], np.concatenate(on_device)[order])

    def verify(self) -> None:
        """Compare every byte that was copied with the file; raise ProfileError at the first that differs."""
        for size in verify_copies(self._holdings, self.ops[self.done()]):
            self.verified_bytes += size

    def release(self) -> None:
        self._holdings.release()
