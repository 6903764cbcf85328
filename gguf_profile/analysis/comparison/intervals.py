"""How far one set of times lies from another. All is done on logarithms, since timing noise multiplies."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gguf_profile.analysis.stats import Floats, student_t

MIN_PASSES = 3
CONFIDENCE = 0.95
# The passes of a run share one machine's mood, so no number of them averages out what changes between runs. These
# two were chosen on repeated real runs, which benchmarks/bench_gate.py makes.
DRIFT = 0.015
"""The deviation of a run's median from one run to the next, on a machine whose passes agree."""
DRIFT_PER_SCATTER = 0.2
"""The further deviation, for each unit by which its passes scatter."""
_UPPER = (1 + CONFIDENCE) / 2


class Interval(NamedTuple):
    """Of new / base - 1."""

    low: float
    high: float


def within_run(base: Sequence[float], new: Sequence[float]) -> Interval | None:
    """Welch's interval about the geometric means, for passes that took turns in one run."""
    if min(len(base), len(new)) < MIN_PASSES:
        return None
    before, after = np.log(base), np.log(new)
    errors = [(float(side.var(ddof=1)) / len(side), len(side) - 1) for side in (before, after)]
    return _about(after.mean() - before.mean(), _margin(errors))


def between_runs(base: Sequence[float], new: Sequence[float]) -> Interval | None:
    """The interval about the medians of two separate runs, with room for the drift between them."""
    if min(len(base), len(new)) < MIN_PASSES:
        return None
    errors = []
    for side in (base, new):
        variance, degrees = _scatter(np.log(side))
        errors.append((variance * (math.pi / 2 / len(side) + DRIFT_PER_SCATTER**2), degrees))
    drift = student_t(math.inf, _UPPER) * math.sqrt(2) * DRIFT
    return _about(math.log(np.median(new) / np.median(base)), math.hypot(_margin(errors), drift))


def _scatter(logs: Floats) -> tuple[float, int]:
    """Yuen's variance of one pass and its degrees of freedom, on which a hiccup in one pass of five has no effect."""
    count, cut = len(logs), len(logs) // 5
    ordered, kept = np.sort(logs), count - 2 * cut
    squares = count * float(ordered.clip(ordered[cut], ordered[-1 - cut]).var())
    return count * squares / kept / (kept - 1), kept - 1


def _margin(errors: Sequence[tuple[float, int]]) -> float:
    """From each side's variance and degrees of freedom, joined as Welch and Satterthwaite do."""
    if not (total := sum(variance for variance, _ in errors)):
        return 0.0
    degrees = 1 / sum((variance / total) ** 2 / own for variance, own in errors)
    return student_t(degrees, _UPPER) * math.sqrt(total)


def _about(centre: float, margin: float) -> Interval:
    return Interval(math.expm1(centre - margin), math.expm1(centre + margin))
