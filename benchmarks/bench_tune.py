"""`tune`'s choice against the best of a full grid, both measured afresh, in a fifth of the grid's time."""

import contextlib
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import gguf_profile
from benchmarks.harness import Estimate, check, interleaved, ratio, synthetic_model
from tests.support.commands import Cli

WAYS = ({"source": "buffered"}, {"source": "direct"}, {"source": "mmap"}, {"source": "mmap", "staging": "none"})
CHUNKS = ("256K", "512K", "1M", "2M", "4M", "8M", "32M")
THREADS = (1, 2, 4, 8, 16)
GRID = [
    {"pattern": "pipelined", **way, "chunk_size": chunk, "threads": threads}
    for way, chunk, threads in itertools.product(WAYS, CHUNKS, THREADS)
]


def main():
    model = synthetic_model("1GiB")
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Cli(Path(scratch), {})) as cli:
        # A standing cluster, so that the grid is not charged for starting workers.
        cli.start("cluster", "start", "keys")
        cli.start("cluster", "join", "keys").wait_for("joined")
        with contextlib.chdir(scratch):
            for cache in ("cold", "warm"):
                _compare(model, cache)


def _compare(model, cache):
    def load(options, repeats=1):
        run = gguf_profile.profile(model, cluster="keys", cache=cache, repeats=repeats, ceilings=False, **options)
        return statistics.median(one.seconds for one in run.summary.passes)

    begun = time.perf_counter()
    times = [load(options) for options in GRID]
    # One pass each may crown a lucky one, so the leaders run again.
    leaders = [GRID[index] for index in sorted(range(len(GRID)), key=times.__getitem__)[:6]]
    best = min(leaders, key=lambda options: load(options, 5))
    grid_seconds = time.perf_counter() - begun

    begun = time.perf_counter()
    (result,) = gguf_profile.tune(model, max(5, grid_seconds / 5), cluster="keys", cache=cache).summary.tuning.results
    check(
        f"{cache}: tune's time over the grid's {grid_seconds:.0f} s",
        (time.perf_counter() - begun) / grid_seconds,
        at_most=0.2,
    )
    print(f"       grid: {best}\n       tune: {result.winner.knobs}")
    fresh = interleaved(11, tuned=lambda: load(result.winner.knobs, 3), grid=lambda: load(best, 3))
    check(f"{cache}: the tuned load, seconds", Estimate.of(fresh["tuned"]))
    check(f"{cache}: its time over the grid's best", ratio(fresh["tuned"], fresh["grid"]), at_most=1.05)
