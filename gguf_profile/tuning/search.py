"""Turns one knob at a time from the best settings so far, then races the leaders."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Protocol

from gguf_profile.units import KIB, MIB

_CHUNKS = (256 * KIB, 512 * KIB, MIB, 2 * MIB, 4 * MIB, 8 * MIB, 32 * MIB)
_THREADS = (1, 2, 4, 8, 16, 32)
_SOURCES = (("buffered", None), ("direct", None), ("mmap", None), ("mmap", "none"))
_DROPPED_ABOVE = (1.35, 1.15, 1.1, 1.05, 1.05)
"""For each further round, how many times the best time a candidate may take and stay in."""
_FINALISTS = 4


@dataclass(frozen=True)
class Knobs:
    """Options of `run`. None leaves one to the pattern."""

    pattern: str
    source: str | None = None
    staging: str | None = None
    chunk_size: int | None = None
    threads: int | None = None
    numa_bind: bool | None = None
    load_mode: str | None = None
    environment: str | None = None
    """NAME=VALUE, for workers that are started with it."""

    def options(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None and name != "environment"}


class Bench(Protocol):
    def trial(self, knobs: Knobs) -> float | None:
        """Seconds per byte on a sample, or None if these knobs cannot run here."""

    def has_time(self) -> bool: ...


class _Field:
    """Every candidate's times so far."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._times: dict[Knobs, list[float]] = {}

    def measure(self, candidates: Iterable[Knobs], again: bool = False) -> None:
        for knobs in candidates:
            if (again or knobs not in self._times) and self._bench.has_time():
                time = self._bench.trial(knobs)
                self._times.setdefault(knobs, []).append(math.inf if time is None else time)

    def leaders(self, within: float, among: Iterable[Knobs] | None = None) -> list[Knobs]:
        """Fastest first. Noise only ever slows a pass, so of two times the lower counts."""
        scores = {
            knobs: statistics.median_low(self._times[knobs]) for knobs in among or self._times if knobs in self._times
        }
        ranked = sorted(scores, key=scores.__getitem__)
        return [knobs for knobs in ranked if scores[knobs] <= within * scores[ranked[0]]]


def search(bench: Bench, default: Knobs, cpus: int, numa: bool) -> Knobs:
    """Every knob gets one sweep before any close call is looked at again, so a short budget still turns them all."""
    field = _Field(bench)

    def best() -> Knobs:
        return next(iter(field.leaders(1)), default)

    def sweep(knob: str, values: Iterable[Any]) -> None:
        start = best()
        field.measure([replace(start, **{knob: value}) for value in values])

    def beside(value: int | None, values: Sequence[int]) -> list[int]:
        return [other for other in values if value and other != value and value / 2 <= other <= value * 2]

    field.measure([*(Knobs("pipelined", source, staging) for source, staging in _SOURCES), default])
    # All that follows builds on this choice.
    if len(close := field.leaders(_DROPPED_ABOVE[0])) > 1:
        field.measure(close[:_FINALISTS], again=True)
    sweep("chunk_size", _CHUNKS)
    if best().pattern == "pipelined":
        # Readers that wait for storage need no core each.
        sweep("threads", [count for count in _THREADS if cpus / 16 <= count <= 8 * cpus])
    if best().threads:
        # The best chunk size moves with the number of threads.
        sweep("chunk_size", beside(best().chunk_size, _CHUNKS))
    sweep("numa_bind", [False] * numa)

    finalists = field.leaders(_DROPPED_ABOVE[1])[:_FINALISTS]
    for limit in _DROPPED_ABOVE[1:]:
        if len(finalists := field.leaders(limit, finalists)) > 1:
            field.measure(finalists, again=True)
    return next(iter(field.leaders(1, finalists)), default)
