"""The 10% gate on simulated timings: 5% noise, and 10 cold and 10 warm passes a side."""

from collections import Counter

import numpy as np

from benchmarks.harness import check
from gguf_profile.analysis.compare import compare_times, decide

TRIALS = 4000


def main():
    random = np.random.default_rng(0)

    def percent(cold, warm):
        def change(cache, factor):
            return compare_times(cache, random.normal(1, 0.05, 10), factor * random.normal(1, 0.05, 10), 0.1)

        gates = Counter(decide([change("cold", cold), change("warm", warm)], 0.1)[0] for _ in range(TRIALS))
        return {gate: 100 * gates[gate] / TRIALS for gate in ("tripped", "undecided")}

    same = percent(1, 1)
    check("% false alarms with no slowdown", same["tripped"], at_most=5)
    check("% undecided with no slowdown", same["undecided"])
    check("% false alarms at exactly the limit, warm", percent(1, 1.1)["tripped"], at_most=5)
    check("% false alarms at exactly the limit, cold and warm", percent(1.1, 1.1)["tripped"], at_most=5)
    check("% caught of 25% slowdowns, warm alone", percent(1, 1.25)["tripped"], at_least=95)
