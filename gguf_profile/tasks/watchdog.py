"""Decides from heartbeats which workers are dead, cut off or hung."""

import time
from collections.abc import Iterable, Mapping

from distributed.scheduler import heartbeat_interval

from gguf_profile.tasks.hub import Beat

_SILENT_SECONDS = 20
_FEWEST_BEATS = 5


class Watchdog:
    def __init__(self, stall_seconds: float) -> None:
        self._stall_seconds = stall_seconds
        self._moved: dict[str, tuple[object, float]] = {}
        self.unreachable: dict[str, str] = {}
        self.hung: dict[str, str] = {}

    def check(self, beats: Mapping[str, Beat], seated: Iterable[str], working: Iterable[str]) -> None:
        """Every worker in `seated` must be alive, and those in `working` must be getting somewhere."""
        shortest = _FEWEST_BEATS * heartbeat_interval(len(beats))
        stall_limit = max(shortest, self._stall_seconds)
        silence_limit = max(shortest, min(self._stall_seconds, _SILENT_SECONDS))
        for address in seated:
            if address not in beats:
                self.unreachable.setdefault(
                    address, "its worker died or lost its connection. Look in dmesg there for an OOM kill or a fault"
                )
            elif beats[address].silent_seconds > silence_limit:
                self.unreachable.setdefault(
                    address, f"its worker has been silent for {silence_limit:.0f} s. Check the node and its network"
                )
        now, before, self._moved = time.monotonic(), self._moved, {}
        for address in set(working) - self.unreachable.keys():
            pulse = beats[address].pulse
            activity, since = before.get(address, (None, now))
            self._moved[address] = (pulse.get("activity"), since if pulse.get("activity") == activity else now)
            if now - self._moved[address][1] > stall_limit + beats[address].silent_seconds:
                self.hung.setdefault(
                    address,
                    f"no progress for {stall_limit:g} s in '{pulse.get('step') or 'waiting for a thread'}': a call "
                    "hangs. Look in dmesg there for a GPU or storage fault, or raise --stall-timeout",
                )
