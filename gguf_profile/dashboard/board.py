"""What the scheduler knows of a run, from its client and from the heartbeats that workers send anyway."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dask.utils import key_split

from gguf_profile.agent.messages import METRIC
from gguf_profile.dask_internals import Heard
from gguf_profile.units import format_seconds, format_size, three_digits

_SILENT_SECONDS = 15


class Feed(NamedTuple):
    """The devices that one worker loads."""

    node: str
    label: str
    total_bytes: int


class Row(NamedTuple):
    feed: Feed
    doing: str
    percent: int
    loaded: str
    rate: str
    last_pass: str


class _Sample(NamedTuple):
    heard: float
    bytes: int
    gb_per_s: float | None


@dataclass
class Board:
    subject: str
    warnings: list[str]
    feeds: Mapping[str, Feed]
    """By worker."""
    status: str = "Getting ready."
    over: bool = False
    report: Callable[[], str] | None = None
    _begun: float = field(default_factory=time.time)
    _running: frozenset[str] = frozenset()
    _samples: dict[str, _Sample] = field(default_factory=dict)
    _last_passes: dict[str, str] = field(default_factory=dict)

    def begin_pass(self, status: str, workers: frozenset[str]) -> None:
        self.status, self._running, self._begun = status, workers, time.time()
        for address in workers:
            self._samples.pop(address, None)

    def end_pass(self, label: str, whole: bool, ended: Mapping[str, tuple[int, float]]) -> None:
        """`ended` has each worker's bytes and seconds."""
        for address in self._running:
            self._last_passes[address] = f"{label}: cut short"
        for address, (size, seconds) in ended.items():
            self._samples[address] = _Sample(time.time(), size, None)
            if whole:
                rate = f", {three_digits(size / seconds / 1e9)} GB/s" if size and seconds else ""
                self._last_passes[address] = f"{label}: {format_seconds(seconds)}{rate}"
        self._running = frozenset()
        self.status = f"{self.status.rstrip('.')}, {'done' if whole else 'cut short'}."

    def finish(self, report: Callable[[], str]) -> None:
        self.report, self.over = report, True

    def rows(self, workers: Mapping[str, Heard]) -> list[Row]:
        return [self._row(address, feed, workers.get(address)) for address, feed in self.feeds.items()]

    def _row(self, address: str, feed: Feed, worker: Heard | None) -> Row:
        pulse = worker.metrics.get(METRIC, {}) if worker else {}
        doing, rate = pulse.get("step") or "waiting", None
        if worker is None:
            doing = "lost"
        elif (silence := time.time() - worker.at) > _SILENT_SECONDS + len(self.feeds) / 100:
            doing = f"silent for {silence:.0f} s"
        elif address in self._running and pulse and worker.at > self._begun:
            # Until its load is under way, a worker still tells of the pass before.
            loading = doing.startswith("load") and pulse["bytes"] < feed.total_bytes
            if loading or any(key_split(key).startswith("load") for key in worker.held_keys):
                rate = self._sample(address, worker.at, pulse["bytes"], loading)
        size = self._samples[address].bytes if address in self._samples else None
        return Row(
            feed,
            doing,
            percent=100 * (size or 0) // max(1, feed.total_bytes),
            loaded="" if size is None else f"{format_size(size)} of {format_size(feed.total_bytes)}",
            rate="" if rate is None else f"{three_digits(rate)} GB/s",
            last_pass=self._last_passes.get(address, ""),
        )

    def _sample(self, address: str, heard: float, size: int, loading: bool) -> float | None:
        """The rate between two heartbeats. One with no bytes yet may have come before the start, so gives none."""
        before = self._samples.get(address)
        if before is None or heard > before.heard:
            rate = (size - before.bytes) / (heard - before.heard) / 1e9 if before and 0 < before.bytes <= size else None
            self._samples[address] = _Sample(heard, size, rate if loading else None)
        return self._samples[address].gb_per_s
