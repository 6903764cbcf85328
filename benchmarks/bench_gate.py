"""The 10% gate on real repeated runs of configs/gate.toml, on an idle machine and on a busy one.

    python -m benchmarks.bench_gate [idle | busy]

Every run is set against every other, so the pairs are not independent: the number of runs says how far to trust them.
"""

import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np

import gguf_profile
from benchmarks.harness import Estimate, check, interleaved, synthetic_model
from tests.support import standin

CONFIG = Path(__file__).parent.parent / "configs" / "gate.toml"
ROUNDS = 8
LINK_MB_PER_S = 8000
PLANTED = 0.25


class Runs:
    def __init__(self, folder):
        self.model, self.rocm = synthetic_model("64MiB"), standin.build(folder)
        self.paths = (folder / f"{number}.zarr" for number in itertools.count())

    def on_host(self):
        return self._run("host")

    def on_standin(self, mb_per_s=LINK_MB_PER_S):
        faults = f"rate hipMemcpyWithStream 0 0 {mb_per_s:.0f}"
        with mock.patch.dict(os.environ, ROCM_PATH=str(self.rocm), STANDIN_DEVICES="1", STANDIN_FAULTS=faults):
            return self._run("hip")

    def _run(self, backend):
        """Each has workers of its own."""
        return gguf_profile.profile(self.model, backend=backend, config=CONFIG, ceilings=False, output=next(self.paths))


def warm_seconds(run):
    return run.summary.loads[-1].seconds.median


def percent_of_gates(pairs):
    gates = Counter(gguf_profile.compare(base, new, "10%").gate for base, new in pairs)
    return {gate: 100 * gates[gate] / gates.total() for gate in ("passed", "tripped", "undecided")}


def check_unchanged(name, runs):
    gates = percent_of_gates(itertools.permutations(runs, 2))
    check(f"% false trips among {len(runs)} runs, {name}", gates["tripped"], at_most=5)
    check(f"% undecided, {name}", gates["undecided"])


def idle(runs):
    # A slower link adds a quarter to the warm load, and less to the cold one.
    added = PLANTED * statistics.median(warm_seconds(runs.on_standin()) for _ in range(2))
    slower = 1 / (1 / LINK_MB_PER_S + added / (runs.model.stat().st_size / 1e6))
    found = interleaved(ROUNDS, host=runs.on_host, same=runs.on_standin, slower=lambda: runs.on_standin(slower))
    check_unchanged("idle, on host", found["host"])
    check_unchanged("idle, on the stand-in", found["same"])
    pairs = list(itertools.product(found["same"], found["slower"]))
    planted = [100 * (warm_seconds(new) / warm_seconds(base) - 1) for base, new in pairs]
    check("% by which the slower link slowed the warm load", Estimate.of(planted[:: ROUNDS + 1]), at_most=28)
    check("% of those slowdowns caught", percent_of_gates(pairs)["tripped"], at_least=90)


@contextlib.contextmanager
def other_work(spinners, reading):
    """Processes that spin, and perhaps one that keeps the model's disk busy."""
    commands = ["while :; do :; done"] * spinners
    commands += ['while :; do dd if="$0" of=/dev/null bs=1M iflag=direct status=none; done'] * reading
    with contextlib.ExitStack() as stack:
        for command in commands:
            process = stack.enter_context(subprocess.Popen(["sh", "-c", command, synthetic_model("128MiB")]))
            stack.callback(process.kill)
        yield


def busy(runs):
    random, cores = np.random.default_rng(), len(os.sched_getaffinity(0))

    def amid_other_work(measure):
        with other_work(int(random.integers(0, cores + 2)), bool(random.random() < 0.3)):
            return measure()

    found = interleaved(
        ROUNDS, host=lambda: amid_other_work(runs.on_host), standin=lambda: amid_other_work(runs.on_standin)
    )
    check_unchanged("busy, on host", found["host"])
    check_unchanged("busy, on the stand-in", found["standin"])


def main(parts=(idle, busy)):
    with tempfile.TemporaryDirectory() as scratch:
        runs = Runs(Path(scratch))
        for part in parts:
            part(runs)


if __name__ == "__main__":
    main([{"idle": idle, "busy": busy}[name] for name in sys.argv[1:]] or (idle, busy))
