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
from gguf_profile.plan import COPIES, Ops
from gguf_profile.replay.steps import Loader
from gguf_profile.replay.verify import verify_copies

_SPIN_NS = 2_000_000
_NEVER = 1 << 62


class Timings(NamedTuple):
    """The operations that have ended. Starts count from the pass's common start."""

    ops: Ops
    start_ns: NDArray[np.int64]
    duration_ns: NDArray[np.int64]


class Replay:
    """One pass over a table of operations. Another thread may watch it, and stop it."""

    def __init__(self, model: Model, ops: Ops, devices: Mapping[int, Device]) -> None:
        self.ops = ops
        self.verified_bytes = 0
        self._loader = Loader(model, devices)
        self._steps = self._loader.bind(ops)
        self._copied = np.r_[0, np.where(COPIES[ops["call"]], ops["bytes"], 0).cumsum()]
        self._stamps: list[int] = []
        self._origin_ns = 0
        self._stop_ns = _NEVER
        next(iter(devices.values())).select()

    def run(self, start_ns: int | None = None, limit_ns: int | None = None) -> None:
        """Begin at `start_ns` on `time.monotonic_ns`'s clock, and begin nothing after `limit_ns` more."""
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
    def bytes_done(self) -> int:
        return int(self._copied[self.ops_done])

    @property
    def total_bytes(self) -> int:
        return int(self._copied[-1])

    def timings(self) -> Timings:
        done = self.ops_done
        begun, ended = np.array(self._stamps[: 2 * done], np.int64).reshape(done, 2).T
        return Timings(self.ops[:done], begun - self._origin_ns, ended - begun)

    def verify(self) -> None:
        """Compare every byte that was copied with the file; raise ProfileError at the first that differs."""
        for size in verify_copies(self._loader, self.ops[: self.ops_done]):
            self.verified_bytes += size

    def release(self) -> None:
        self._loader.release()
