"""What the benchmarks share: paired rounds, ratios with intervals, and targets that can be missed."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from scipy.stats import binom

import gguf_profile

SCRATCH = Path(os.environ.get("BENCH_DIR", Path(__file__).parent.parent / "build" / "bench"))
"""Models are made here once. It must be on the disk that is to be measured."""
COMMAND = [sys.executable, "-m", "gguf_profile"]

missed: list[str] = []


@dataclass(frozen=True)
class Estimate:
    """A median with its distribution-free 95% interval, which is the whole range up to 8 values."""

    median: float
    low: float
    high: float
    n: int

    @classmethod
    def of(cls, values):
        ordered = sorted(values)
        rank = max(int(binom.ppf(0.025, len(ordered), 0.5)) - 1, 0)
        return cls(statistics.median(ordered), ordered[rank], ordered[-1 - rank], len(ordered))

    def __str__(self):
        return f"{self.median:.4g}" + (f" [{self.low:.4g}, {self.high:.4g}] n={self.n}" if self.n > 1 else "")


def interleaved(rounds: int, **sides: Callable[[], float]) -> dict[str, list[float]]:
    """Each side once a round, in an order that rotates, so that drift falls on all alike."""
    names = list(sides)
    results = {name: [] for name in names}
    for index in range(rounds):
        for name in names[index % len(names) :] + names[: index % len(names)]:
            results[name].append(sides[name]())
    return results


def ratio(numerators, denominators) -> Estimate:
    return Estimate.of(a / b for a, b in zip(numerators, denominators, strict=True))


def check(name: str, value: Estimate | float, *, at_least: float | None = None, at_most: float | None = None) -> None:
    """Print a figure beside its target, which the median must meet."""
    estimate = value if isinstance(value, Estimate) else Estimate.of([value])
    met = (at_least is None or estimate.median >= at_least) and (at_most is None or estimate.median <= at_most)
    bounds = [f"{sign} {bound:g}" for sign, bound in ((">=", at_least), ("<=", at_most)) if bound is not None]
    verdict = "" if not bounds else "met" if met else "MISSED"
    print(f"{verdict:7}{name}: {estimate}" + (f" (target {' and '.join(bounds)})" if bounds else ""), flush=True)
    if not met:
        missed.append(name)


def seconds(function: Callable[[], object]) -> float:
    begun = time.perf_counter()
    function()
    return time.perf_counter() - begun


def output_of(*command, **keywords) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **keywords)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr}")
    return done.stdout


def peak_mib(*command) -> float:
    """The most resident memory that a command held."""
    # Through a small parent: a child's peak starts at that of the process which forked it.
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(output_of(sys.executable, "-c", script, *command)) / 1024


def synthetic_model(size: str, layers: int | None = None) -> Path:
    path = SCRATCH / f"random-{size}-{layers or 'default'}.gguf"
    return path if path.exists() else gguf_profile.synthesize(path, size, layers=layers).path
