"""Decides from heartbeats which workers are dead, cut off or hung."""

import time
from collections.abc import Iterable, Mapping

from gguf_profile.cluster import causes
from gguf_profile.cluster.scheduler_side import Beat
from gguf_profile.dask_internals import heartbeat_interval

_SILENT_SECONDS = 20
_FEWEST_BEATS = 5
_CALL_HANGS = "a call hangs. Look in dmesg there for a GPU or storage fault, or raise --stall-timeout"


class Watchdog:
    def __init__(self, stall_seconds: float) -> None:
        self._stall_seconds = stall_seconds
        self._moved: dict[str, tuple[object, float]] = {}
        self.unreachable: dict[str, str] = {}
        self.hung: dict[str, str] = {}

    def silent(self, beats: Mapping[str, Beat]) -> set[str]:
        """Workers whose heartbeats have stopped, though the scheduler has not given them up."""
        limit = max(_FEWEST_BEATS * heartbeat_interval(len(beats)), min(self._stall_seconds, _SILENT_SECONDS))
        return {address for address, beat in beats.items() if beat.silent_seconds > limit}

    def check(
        self, beats: Mapping[str, Beat], assigned: Iterable[str], working: Iterable[str], model: str | None
    ) -> None:
        """Every worker in `assigned` must be alive, and those in `working` must be getting somewhere."""
        stall_limit = max(_FEWEST_BEATS * heartbeat_interval(len(beats)), self._stall_seconds)
        silent = self.silent(beats)
        for address in assigned:
            if address not in beats:
                self.unreachable.setdefault(address, causes.lost(model))
            elif address in silent:
                cause = f"its worker has been silent for {beats[address].silent_seconds:.0f} s"
                self.unreachable.setdefault(address, f"{cause}. Check the node, its network and its storage")
        now, before, self._moved = time.monotonic(), self._moved, {}
        for address in set(working) - self.unreachable.keys():
            pulse = beats[address].pulse
            activity, since = before.get(address, (None, now))
            self._moved[address] = (pulse.get("activity"), since if pulse.get("activity") == activity else now)
            if now - self._moved[address][1] > stall_limit + beats[address].silent_seconds:
                waits = {causes.StorageWait(*wait) for wait in pulse.get("storage_waits", ())}
                cause = causes.hung_read(waits, model) if waits else _CALL_HANGS
                step = pulse.get("step") or "waiting for a thread"
                self.hung.setdefault(address, f"no progress for {stall_limit:g} s in '{step}': {cause}")
