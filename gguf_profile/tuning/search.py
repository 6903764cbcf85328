"""Turns one knob at a time, and races its values against the best so far."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Protocol

from gguf_profile.units import KIB, MIB

_CHUNKS = (256 * KIB, 512 * KIB, MIB, 2 * MIB, 4 * MIB, 8 * MIB, 32 * MIB)
_THREADS = (1, 2, 4, 8, 16, 32)
_SOURCES = (("buffered", None), ("direct", None), ("mmap", None), ("mmap", "none"))
_DROPPED_ABOVE = (1.35, 1.15, 1.08, 1.05)
"""After each round, how many times the best time a candidate may take and stay in."""
_BETTER = 0.98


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


def race(bench: Bench, candidates: Sequence[Knobs]) -> Knobs:
    """Interleaved rounds, with the losers dropped after each. The first candidate holds its place unless beaten."""
    times: dict[Knobs, list[float]] = {knobs: [] for knobs in candidates}
    for limit in _DROPPED_ABOVE:
        for knobs in list(times):
            if not bench.has_time():
                break
            if (time := bench.trial(knobs)) is None:
                del times[knobs]
            else:
                times[knobs].append(time)
        # Noise only ever slows a pass, so one bad pass must not put a candidate out.
        fastest = {knobs: min(own) for knobs, own in times.items() if own}
        times = {knobs: times[knobs] for knobs, time in fastest.items() if time <= limit * min(fastest.values())}
        if len(times) < 2:
            break
    scores = {
        knobs: statistics.median(own) * (_BETTER if knobs == candidates[0] else 1) for knobs, own in times.items()
    }
    return min(scores, key=scores.__getitem__, default=candidates[0])


def search(bench: Bench, default: Knobs, cpus: int, numa: bool) -> Knobs:
    pipelined = Knobs("pipelined")
    ways = [replace(pipelined, source=source, staging=staging) for source, staging in _SOURCES]
    best = race(bench, [pipelined, default, *ways])

    def turned(knob: str, values: Sequence[Any]) -> Knobs:
        candidates = list(dict.fromkeys([best, *(replace(best, **{knob: value}) for value in values)]))
        return race(bench, candidates) if len(candidates) > 1 else best

    if best.pattern == "pipelined":
        # Readers that wait for storage need no core each.
        best = turned("threads", [count for count in _THREADS if count <= 8 * cpus])
    best = turned("chunk_size", _CHUNKS)
    if best.threads and best.chunk_size:
        # The best number of threads moves with the chunk size.
        best = turned("threads", [count for count in _THREADS if count in (best.threads // 2, best.threads * 2)])
    return turned("numa_bind", [False] if numa else [])
